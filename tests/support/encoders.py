"""Tiny random checkpoints with an encoder, written by transformers, and what it makes of them."""

import functools
import random
import string

import torch
import transformers

from support.checkpoints import VOCABULARY, byte_level_tokenizer

MINILM, MARCO = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
FLAN_T5 = "google/flan-t5-small"
_BERT = dict(
    hidden_size=72, num_attention_heads=3, intermediate_size=136, num_hidden_layers=2, max_position_embeddings=90,
)  # fmt: skip
_T5 = dict(
    d_model=64, d_kv=24, num_heads=3, d_ff=136, num_layers=4, num_decoder_layers=3, decoder_start_token_id=0,
    relative_attention_num_buckets=12, relative_attention_max_distance=20,
)  # fmt: skip
KINDS = {
    "bert": ("BertModel", _BERT),
    "roberta": ("RobertaForMaskedLM", _BERT | dict(type_vocab_size=1, hidden_act="relu")),
    "bert reranker": ("BertForSequenceClassification", _BERT | dict(num_labels=1)),
    "roberta reranker": ("XLMRobertaForSequenceClassification", _BERT | dict(num_labels=1, type_vocab_size=1)),
    "t5": ("T5ForConditionalGeneration", _T5),
    "flan": ("T5ForConditionalGeneration", _T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False)),
}


def _tokenizer(kind):
    if kind.startswith("bert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        pieces += [p + c for p in ("", "##") for c in string.ascii_letters]
        return transformers.BertTokenizer({piece: i for i, piece in enumerate(pieces)}, do_lower_case=False)
    if kind.startswith("roberta"):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "Ġ", *string.ascii_letters]
        return transformers.RobertaTokenizer({piece: i for i, piece in enumerate(pieces)}, [])
    return byte_level_tokenizer()


def write_encoder(folder, kind):
    name, settings = KINDS[kind]
    torch.manual_seed(1)
    model = (made := getattr(transformers, name))(made.config_class(vocab_size=VOCABULARY, **settings))
    if kind == "flan":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    with torch.no_grad():  # Large enough that every weight, bias and gain changes the answer.
        for name, parameter in model.named_parameters():
            gain = "norm" in name.lower() and name.endswith("weight")
            parameter.normal_(int(gain), 1 if "relative" in name else 0.3 if parameter.ndim == 1 else 0.1)
    model.save_pretrained(folder)
    _tokenizer(kind).save_pretrained(folder)
    return folder


def texts(*lengths):
    """Each has that many letters."""
    rng = random.Random(sum(lengths))
    return ["".join(rng.choices(string.ascii_letters, k=length)) for length in lengths]


@functools.lru_cache(1)
def reference(model):
    name = transformers.AutoConfig.from_pretrained(model).architectures[0]
    return getattr(transformers, name).from_pretrained(model, dtype=torch.float32).eval()


@torch.no_grad()
def mean_states(model, prompts, dtype=torch.float32):
    encoder = transformers.AutoModel.from_pretrained(model, dtype=dtype)
    return torch.stack([encoder(torch.tensor([ids])).last_hidden_state[0].float().mean(0) for ids in prompts])


@torch.no_grad()
def scores(model, query, documents):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    batch = tokenizer([query] * len(documents), documents, padding=True, return_tensors="pt")
    return reference(model)(**batch).logits[:, 0].sigmoid()


def answer(model, prompt, count, **settings):
    """Greedy tokens, and their logprobs."""
    return _answer(model, tuple(prompt), count, **settings)


@functools.cache
@torch.no_grad()
def _answer(model, prompt, count, **settings):
    settings = dict(max_new_tokens=count, do_sample=False, eos_token_id=None) | settings
    out = reference(model).generate(
        torch.tensor([prompt]), output_logits=True, return_dict_in_generate=True, **settings
    )
    tokens = out.sequences[0, 1:]
    return tokens.tolist(), torch.cat(out.logits).log_softmax(1)[range(len(tokens)), tokens].tolist()


def vectors(results):
    return torch.tensor([result.outputs.embedding for result in results])
