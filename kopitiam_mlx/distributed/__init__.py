"""One model across several processes, each of which holds a run of its layers, on `mx.distributed`.

`joining.py` loads each process's `share.py`. The first process runs the engine on `runner.py`, whose `messages.py` go
once round the `ring.py` for each step.
"""
