"""A simulated H100, on which the launch code runs with no GPU.

cuda-bindings, cudnn-frontend, cuDNN's plans and their variant packs are the real ones. Only the driver and the kernels'
execution are replaced: a generated kernel is compiled for the host, and the reference computes each cuDNN plan from the
addresses in its variant pack. So a pass shows that the right bytes reach the right places in the right order. It shows
nothing about cuDNN's kernels or about speed, and is never a GPU result.
"""

import functools


@functools.cache
def install():
    """Puts the simulated device under this process's libraries, for good."""
    from tests.simulated import driver, kernels, plans

    plans.install()
    kernels.install()
    driver.install()
    _reach_workers()


def _reach_workers():
    """Puts the device under the worker processes in which `reduce` and `repro` launch kernels."""
    from graphjson._os.isolation import Worker

    call = Worker.call

    def call_simulated(self, function, *arguments):
        if function.__name__ in ("mismatch", "nonfinite", "_check"):
            call(self, install)
        return call(self, function, *arguments)

    Worker.call = call_simulated
