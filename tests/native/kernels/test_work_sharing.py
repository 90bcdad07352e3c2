import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

from tests.native.kernels.driver import Driver
from tests.native.kernels.problems import Weights, exact_inputs, product

ONE_OF_EACH_FAMILY = [Type.F16, Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.IQ4_XS, Type.IQ2_XS]


@pytest.mark.parametrize("kind", ONE_OF_EACH_FAMILY, ids=lambda kind: kind.name)
@pytest.mark.parametrize("tokens", [1, 2, 9, 30, 70, 100])
def test_threads_that_help_each_other_leave_no_row_out(
    driver: Driver, kind: Type, tokens: int
) -> None:
    """Only a large matrix is cut into parts. Each run has a new result, which starts as NaN."""
    weights = Weights(kind, 6001, 512)
    inputs = exact_inputs(tokens, 512)
    matrix, source = weights.tensor(driver), driver.tensor(Type.F32, inputs.shape, inputs)
    for threads in (2, 3, 7):
        node = product(driver, matrix, source, data=np.full((tokens, 6001), np.nan, "f4"))
        assert driver.run(node, threads=threads) == [True]
        weights.check(driver, inputs, driver.read(node))
