import collections
import random

from hocket.runtime.frontend.router import Router
from support.oracle import generate, random_prompts
from support.threads import threaded_llm


def router(pages=100):
    made = Router(page_size=4)
    for replica in range(3):
        made.reset(replica, pages)
    return made


def test_the_longest_cached_prefix_wins_and_without_one_the_idlest():
    routes = router()
    assert routes.route([1] * 5, {1: 0}) == 1 and routes.route([1] * 13, {2: 0}) == 2
    assert routes.route([1] * 20, {0: 0, 1: 3, 2: 5}) == 2
    assert routes.route([2] * 20, {0: 4, 1: 3, 2: 5}) == 1


def test_a_popular_prefix_spills_over_and_no_replica_idles():
    routes, loads = router(), collections.Counter({0: 0, 1: 0, 2: 0})
    for _ in range(300):
        loads[routes.route([1] * 9, loads)] += 1
    assert sorted(loads.values()) == [100] * 3


def test_a_prefix_is_forgotten_when_the_cache_would_have_evicted_it_or_has_restarted():
    routes, busier = router(pages=4), {0: 0, 1: 1}
    for token in (1, 2, 3):
        routes.route([token] * 9, {1: 0})
    assert [routes.route([token] * 9, busier) for token in (1, 2, 3)] == [0, 1, 1]
    routes.reset(1, 4)
    assert routes.route([3] * 9, busier) == 0


def test_two_replicas_hit_the_cache_at_least_nine_tenths_as_often_as_one(tiny):
    """With four requests a prefix, a router that is blind to prefixes would reach about seven tenths."""
    prefixes, tails = random_prompts(*[96] * 32), iter(random_prompts(*[12] * 128, seed=1))
    prompts = [prefix + next(tails) for prefix in prefixes for _ in range(4)]
    random.Random(0).shuffle(prompts)
    hits = {}
    for replicas in (1, 2):
        with threaded_llm(tiny(), launcher="local", replicas=replicas, kv_cache_tokens=8192) as llm:
            results = [r for at in range(0, 128, 32) for r in generate(llm, prompts[at : at + 32], max_tokens=2)]
            hits[replicas] = sum(result.num_cached_tokens for result in results)
            assert min(replica.prompt_tokens for replica in llm._frontend.replicas) > 108 * 40
    print(hits)
    assert hits[1] == 32 * 3 * 96 and hits[2] >= 0.9 * hits[1]
