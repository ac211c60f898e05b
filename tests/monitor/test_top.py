"""`accl top` finds this user's job with no setting, and shows all its ranks on all hosts."""

import os
import re
import signal
import socketserver
import threading
import time

import numpy as np

from ranks import Ranks
from watching import begin, command, join, reduce


def top(capsys, ranks, interval=0.3):
    status, out, err = command(capsys, "top", "--pid", ranks.pid(0), "--interval", interval)
    assert (status, err) == (0, "")
    opening, table = out.split("\n\n")
    return opening.splitlines(), [
        re.split(r"\s{2,}", row.strip()) for row in table.splitlines()[1:]
    ]


def train(me, stop):
    flag = np.zeros(1)
    while not flag[0]:
        time.sleep(0.1 * (me.rank == 2))
        flag[0] = stop.exists()
        me.state["comm"].all_reduce(flag)


def test_it_shows_rates_and_who_is_slow_then_behind_then_frozen(tmp_path, capsys):
    with Ranks(3) as ranks:
        ranks.run(join)
        ranks.start(train, tmp_path / "stop")
        opening, rows = top(capsys, ranks, 1)
        (tmp_path / "stop").touch()
        assert all(outcome.ok for outcome in ranks.collect())
        assert opening[0] == "a job of 3 ranks on 1 host" and opening[1].startswith("rank 2 (host")
        assert [(row[0], row[2]) for row in rows] == [(str(r), str(ranks.pid(r))) for r in range(3)]
        assert all(1 <= int(row[3]) <= 12 for row in rows)
        waiting, awaited = ([int(row[column][:-1]) for row in rows] for column in (5, 6))
        assert waiting[2] < min(waiting[:2]) and awaited[2] > max(awaited[:2])

        ranks.run(begin, on=[0, 2])
        opening, rows = top(capsys, ranks)
        assert re.match(r'rank 1 \(.*\) did not make all_reduce #\d+ in group "world"', opening[1])
        assert re.match(r'all_reduce #\d+ in group "world" for .* in begin$', rows[0][-1])
        assert rows[1][-1].startswith("in no call, at ") and rows[0][5] == "100%"
        assert rows[1][6] == "100%"

        ranks.signal(1, signal.SIGSTOP)
        opening, rows = top(capsys, ranks, 0.01)
        assert re.match(r"rank 1 \(.*\) gave no answer", opening[1])
        assert rows[1] == ["1", "gave no answer"]
        ranks.signal(1, signal.SIGCONT)
        ranks.run(reduce, on=[1])
        ranks.run(reduce)
        pid = ranks.pid(0)
    status, _, err = command(capsys, "top", "--pid", pid)
    assert status == 1 and f"no rank of yours answers in process {pid}" in err


def test_a_job_that_ends_while_it_is_asked_hides_no_rank_of_another(capsys):
    class Leaving(socketserver.BaseRequestHandler):
        def handle(self):
            self.request.recv(1)
            self.request.sendall(b"{}\n")

    name = f"\0accl-acc170b0{os.getpid():08x}"
    with Ranks(1) as ranks, socketserver.UnixStreamServer(name, Leaving) as server:
        ranks.run(join)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            _, rows = top(capsys, ranks, 0.01)
        finally:
            server.shutdown()
        assert [row[2] for row in rows] == [str(ranks.pid(0))]
