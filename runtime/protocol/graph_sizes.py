"""The sizes that steps are padded to, so that a few CUDA graphs serve them all."""


def decode_graph_sizes(num_slots: int) -> list[int]:
    """For steps in which every request decodes. The sizes count requests."""
    return _sizes_up_to(num_slots, [1, 2, 4, 8, *range(16, 256, 16), *range(256, num_slots, 64)])


def mixed_graph_sizes(max_tokens: int) -> list[int]:
    """For steps with prompts in them. The sizes count tokens."""
    return _sizes_up_to(max_tokens, [16, 32, 64, *range(128, 1024, 128), *range(1024, 2048, 256)])


def _sizes_up_to(largest: int, ladder: list[int]) -> list[int]:
    return [size for size in ladder if size < largest] + [largest]
