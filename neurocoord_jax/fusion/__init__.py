"""A compiler from a JAX function of one run to one Dr.Jit kernel that repeats it for many. It knows no model.

| Module | Job |
| --- | --- |
| `scalars` | A program of scalar operations, simplified as it is built |
| `interpreter`, `indexing`, `elementwise` | From a jaxpr to such a program |
| `emitter` | From the program to Dr.Jit's operations |
| `tables` | How the runs' arrays lie in memory |
| `kernel` | The loop that steps each run, and refills its lane |
| `runtime` | Loading Dr.Jit for a device |
"""
