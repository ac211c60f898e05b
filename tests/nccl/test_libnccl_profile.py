import os

from libnccl import WITHOUT_GPUS, join, total

import accl
from accl.tune import profile
from accl.tuning import Rule
from ranks import Ranks


def make_profile(me, path):
    with accl.Communicator.from_env() as comm:
        if me.rank == 0:
            profile.save(
                path, [profile.Cluster(comm.cluster_shape(), [Rule(algorithm="flat:tree")])]
            )
            os.environ["ACCL_PROFILE"] = str(path)


def add_up(me):
    return total(me.state["comm"], me.rank + 1)


def test_the_drop_in_follows_a_profile_made_in_python(tmp_path):
    with Ranks(2, WITHOUT_GPUS | {"ACCL_LOG": "info"}) as ranks:
        ranks.run(make_profile, tmp_path / "profile.json")
        outcomes = join(ranks).attempt(add_up)
    assert [outcome.value for outcome in outcomes] == [3, 3]
    assert "all_reduce from 4 bytes uses tree, by rule 0" in outcomes[0].stderr
