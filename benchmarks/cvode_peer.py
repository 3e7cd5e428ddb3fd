"""CVODE's BDF with dense LU, on the compiled right-hand side.

It calls the SUNDIALS that scikit-sundae ships through the C interface, so there is no Python inside a saved interval.
"""

import ctypes
from ctypes import byref, c_double, c_long, c_void_p

import numpy as np
from compiled_peer import cvode_jacobian, cvode_rate
from sksundae import _cy_cvode

_BDF, _NORMAL = 2, 1
# The Jacobian jumps at the edge of the boundary layer. By default CVODE keeps it for too long, and stalls.
_OPTIONS = {
    "JacEvalFrequency": c_long(1),
    "LSetupFrequency": c_long(10),
    "NonlinConvCoef": c_double(0.01),
    "MaxErrTestFails": 50,
    "MaxConvFails": 50,
}
_sundials = ctypes.CDLL(_cy_cvode.__file__)


def _new(name, *arguments):
    function = getattr(_sundials, name)
    function.restype = c_void_p
    return c_void_p(function(*arguments))


_context = c_void_p()
_sundials.SUNContext_Create(0, byref(_context))
# A failure is a verdict here, and needs no message.
_sundials.SUNContext_ClearErrHandlers(_context)


def cvode(problem, start, times, rtol, atol, most_steps):
    size, y, reached = len(start), np.tile(start, (len(times), 1)), byref(c_double())
    vector = _new("N_VMake_Serial", size, c_void_p(start.ctypes.data), _context)
    matrix = _new("SUNDenseMatrix", size, size, _context)
    lu = _new("SUNLinSol_Dense", vector, matrix, _context)
    memory = _new("CVodeCreate", _BDF, _context)
    try:
        _sundials.CVodeInit(memory, c_void_p(cvode_rate.address), c_double(times[0]), vector)
        _sundials.CVodeSetUserData(memory, c_void_p(problem.ctypes.data))
        _sundials.CVodeSStolerances(memory, c_double(rtol), c_double(atol))
        _sundials.CVodeSetLinearSolver(memory, lu, matrix)
        _sundials.CVodeSetJacFn(memory, c_void_p(cvode_jacobian.address))
        _sundials.CVodeSetMaxNumSteps(memory, c_long(most_steps))
        for name, value in _OPTIONS.items():
            getattr(_sundials, f"CVodeSet{name}")(memory, value)
        for k in range(1, len(times)):
            if _sundials.CVode(memory, c_double(times[k]), vector, reached, _NORMAL) < 0:
                return None
            y[k] = start
        return y
    finally:
        _sundials.CVodeFree(byref(memory))
        _sundials.SUNLinSolFree(lu)
        _sundials.SUNMatDestroy(matrix)
        _sundials.N_VDestroy(vector)
