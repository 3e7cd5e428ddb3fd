"""LSODA on the compiled right-hand side: SciPy's, and numbalsoda's, which has no Python in its loop."""

import warnings

import numpy as np
from compiled_peer import Escape, numbalsoda_rate, scipy_jacobian, scipy_rate
from scipy.integrate import ODEintWarning, odeint


def scipy_lsoda(problem, start, times, rtol, atol, most_steps):
    arguments = problem.ctypes.data, np.empty_like(start), np.empty((len(start), len(start)))
    options = {"col_deriv": True, "rtol": rtol, "atol": atol, "mxstep": most_steps}
    try:
        with warnings.catch_warnings(action="error", category=ODEintWarning):
            return odeint(scipy_rate, start, times, arguments, scipy_jacobian, **options)
    except Escape, ODEintWarning:
        return None


def numba_lsoda(problem, start, times, rtol, atol, most_steps):
    # The import compiles for some seconds, and only the workers need it.
    from numbalsoda import lsoda

    y, success = lsoda(numbalsoda_rate.address, start, times, problem.reshape(1).view(float), rtol, atol, most_steps)
    return y if success else None
