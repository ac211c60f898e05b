"""Python objects, pickled."""

import itertools
import pickle
from typing import Any

import numpy as np

from accl.horovod import _calls, _job
from accl.horovod._engine.request import Call
from accl.horovod.common.process_sets import ProcessSet, global_process_set


def broadcast_object(
    obj: Any,
    root_rank: int = 0,
    name: str | None = None,
    process_set: ProcessSet = global_process_set,
) -> Any:
    """Returns the root's object. The other ranks' `obj` is not looked at."""
    call, name = _calls.broadcast_from(root_rank), name or "object"
    is_root = _job.current().rank == root_rank
    data = _pickle(obj if is_root else None, call, f"{name}.size", process_set)
    (length,) = _calls.start(call, [np.array(len(data))], f"{name}.size", process_set).wait()
    if not is_root:
        data = np.empty(length, np.uint8)
    _calls.start(call, [data], f"{name}.data", process_set, in_place=True).wait()
    return obj if is_root else pickle.loads(data.data)


def allgather_object(
    obj: Any, name: str | None = None, process_set: ProcessSet = global_process_set
) -> list[Any]:
    """Returns every rank's object, in rank order."""
    call, name = Call("allgather"), f"{name or 'object'}.data"
    pending = _calls.start(call, [_pickle(obj, call, name, process_set)], name, process_set)
    (data,) = pending.wait()
    bounds = itertools.pairwise(pending.request.bounds[0])
    return [pickle.loads(data[start:end]) for start, end in bounds]


def _pickle(obj: Any, call: Call, name: str, process_set: ProcessSet) -> Any:
    try:
        return np.frombuffer(bytearray(pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)), np.uint8)
    except Exception as error:
        reason = f"the object cannot be pickled: {error}"
        raise _calls.reject(call, name, process_set, reason) from error
