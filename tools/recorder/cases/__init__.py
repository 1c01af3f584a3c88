"""The recipes, by the name of the fixture that each makes."""

from tools.recorder.cases import attention, attention_fp8, convolution, elementwise, matrices, norms, sweep

CORPUS = elementwise.CASES | matrices.CASES | convolution.CASES | norms.CASES | attention.CASES | attention_fp8.CASES
SWEEP = sweep.CASES
