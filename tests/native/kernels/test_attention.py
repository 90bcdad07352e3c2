import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver
from tests.native.kernels.problems import Attention, causal, forks, mixed

CACHE_TYPES = [Type.F16, Type.Q8_0, Type.Q4_0]


def check(driver: Driver, problem: Attention, threads: int = 2) -> None:
    node = problem.node(driver)
    assert driver.run(node, threads=threads) == [True]
    problem.check(driver, node)


def generate(seed: int) -> Attention:
    rng = np.random.default_rng(seed)

    def number(low: int, high: int) -> int:
        return int(np.exp(rng.uniform(np.log(low), np.log(high + 1))))

    lists = None
    match seed % 6:
        case 0:
            visible = causal(number(1, 80), number(1, 200))
        case 1:
            visible = causal(number(1, 80), number(10, 200), window=number(1, 100))
        case 2:
            visible, lists = forks(number(1, 300), [number(1, 70) for _ in range(number(2, 9))])
        case 3:
            visible, lists = mixed([(number(1, 30), number(1, 60)) for _ in range(number(2, 5))])
        case 4:  # Separate caches.
            visible = np.concatenate([causal(3, 70), causal(3, 70, window=number(1, 50))])
        case _:  # No pattern at all, and some tokens see nothing.
            tokens = number(1, 70)
            visible = rng.random((2, tokens, 50)) < rng.choice([0, 0.1, 0.9], (2, tokens, 1))
            lists = np.stack([rng.permutation(70)[:50] - 4 for _ in range(2)])
    key_type, value_type = ([Type.F16, *CACHE_TYPES][i] for i in rng.integers(4, size=2))
    sizes = [64, 64, 96, 128, 192, 256] + [80, 112] * (key_type == value_type == Type.F16)
    key_size = int(rng.choice(sizes))
    return Attention(
        visible,
        lists,
        kv_heads=number(1, 3),
        group=number(1, 8),
        key_size=key_size,
        value_size=int(rng.choice([key_size, key_size, rng.choice(sizes)])),
        key_type=key_type,
        value_type=value_type,
        soft_cap=float(rng.choice([0, 0, 3, 50])),
        has_sinks=rng.random() < 0.3,
        seed=seed,
    )


@pytest.mark.parametrize("threads", [1, 2, 3, 5])
def test_generated_shapes_and_masks_match_float64(driver: Driver, threads: int) -> None:
    for seed in range(100 * threads, 100 * threads + 18):
        check(driver, generate(seed), threads)


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("size", [32, 64, 96, 128, 256])
def test_every_small_row_count_matches_float64(driver: Driver, kind: Type, size: int) -> None:
    for rows in [*range(1, 12), 17, 32, 33]:
        check(driver, Attention(causal(rows, 70), None, 1, 1, size, size, kind, kind, seed=rows))


@pytest.mark.parametrize("kind", CACHE_TYPES, ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 13])
@pytest.mark.parametrize(
    "heads",
    [(2, 4, 512, 512), (1, 20, 576, 512), (1, 3, 576, 576)],
    ids=["gemma4", "latent", "largest"],
)
def test_the_largest_heads_match_float64(driver, kind, tokens, heads):
    check(driver, Attention(causal(tokens, 70), None, *heads, kind, kind))


@pytest.mark.parametrize(("tokens", "group"), [(32, 4), (33, 4), (64, 4), (52, 5), (64, 8)])
def test_the_fullest_tiles_of_the_largest_heads_match_float64(driver, tokens, group):
    check(driver, Attention(causal(tokens, 40), None, 1, group, 576, 576), threads=1)


@pytest.mark.parametrize("tokens", [1, 8, 24])
def test_a_long_cache_is_split_and_merged(driver: Driver, tokens: int) -> None:
    check(driver, Attention(causal(tokens, 2100), kv_heads=1, has_sinks=True), threads=17)


@pytest.mark.parametrize("tokens", [1, 8, 24])
def test_huge_scores_do_not_overflow(driver: Driver, tokens: int) -> None:
    problem = Attention(causal(tokens, 100))
    problem.queries[..., 0] = np.sign(problem.queries[..., 0])
    problem.keys[0, 50, :, 0] = 4000
    check(driver, problem)


@pytest.mark.parametrize("tokens", [1, 8, 24])
def test_zero_queries_keys_and_values_are_ordinary(driver: Driver, tokens: int) -> None:
    problem = Attention(causal(tokens, 100))
    problem.queries[0, 0, 0] = problem.keys[0, 10:80] = problem.values[0, 30:100] = 0
    check(driver, problem)


@pytest.mark.parametrize("tokens", [1, 8, 24])
def test_cells_that_nobody_sees_are_not_read(driver: Driver, tokens: int) -> None:
    visible = causal(tokens, 100) & (np.arange(100 + tokens) % 3 > 0)
    poisoned = Attention(visible)
    poisoned.keys[0, ::3] = poisoned.values[0, ::3] = np.nan
    node = poisoned.node(driver)
    driver.run(node)
    Attention(visible).check(driver, node)


@pytest.mark.parametrize("sequences", [[(1, 400), (20, 300)], [(27, 60)], [(9, 40), (50, 50)]])
def test_the_thread_count_does_not_change_a_bit(driver: Driver, sequences) -> None:
    node = Attention(*mixed(sequences)).node(driver)
    results = set()
    for threads in (1, 2, 3, 7, 12):
        assert driver.run(node, threads=threads) == [True]
        results.add(driver.read(node).tobytes())
    assert len(results) == 1


def test_forks_read_their_prefix_once(driver: Driver) -> None:
    tails = [20, 25, 30, 35, 40, 45, 50, 55]
    cells, pairs = driver.count_work(Attention(*forks(3000, tails)).node(driver))
    assert (cells, pairs) == (3000 + sum(tails), 8 * 3000 + sum(tails))


def test_sequences_in_a_mixed_batch_skip_each_others_cells(driver: Driver) -> None:
    visible, lists = mixed([(1, 1000), (1, 1000), (1, 1000), (30, 500)])
    cells, pairs = driver.count_work(Attention(visible, lists).node(driver))
    assert cells == lists.size
    assert visible.sum() <= pairs < 1.05 * visible.sum()


def test_a_sliding_window_reads_only_the_window(driver: Driver) -> None:
    assert driver.count_work(Attention(causal(1, 2000, window=128)).node(driver)) == (128, 128)


@pytest.mark.parametrize("sizes", [(64, 64), (80, 80), (72, 72), (40, 64), (32, 12)], ids=str)
@pytest.mark.parametrize(("slices", "tokens", "group"), [(1, 3, 1), (2, 70, 2), (1, 300, 1)])
@pytest.mark.parametrize("masked", [False, True])
def test_an_encoder_needs_no_mask_and_may_have_any_head_size(
    driver, sizes, slices, tokens, group, masked
):
    visible = np.ones((slices, tokens, tokens), bool) & (causal(tokens, 0) if masked else True)
    problem = Attention(visible, None, 2, group, *sizes)
    sources = problem.sources(driver)
    sources[3] = sources[3] if masked else None
    node = problem.node(driver, sources)
    assert driver.run(node, threads=3) == [True]
    problem.check(driver, node)


def test_an_abandoned_picture_leaves_no_plan_for_one_of_another_size(driver):
    node = None
    for tokens, run in (20, driver.abandon), (50, driver.run):
        problem = Attention(np.ones((1, tokens, tokens), bool))
        node = problem.node(driver, problem.sources(driver)[:3], replacing=node)
        run(node)
    problem.check(driver, node)


@pytest.mark.parametrize("bad", range(4))
@pytest.mark.parametrize("group", [1, 2, 4, 8])
def test_a_query_that_is_not_a_number_spoils_no_other_sequence(driver, group, bad):
    problem = Attention(*forks(64, [3] * 4), group=group)
    expected = np.delete(problem.answer(), bad, axis=0)
    problem.queries[bad] = np.nan
    node = problem.node(driver)
    assert driver.run(node) == [True]
    found = np.delete(driver.read(node), bad, axis=0)
    np.testing.assert_allclose(found, expected, atol=0.03 if driver.has_tiles else 0.004)
