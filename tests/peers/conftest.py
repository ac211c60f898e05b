import pytest

import layouts

# Each process asks for 32 hardware queues. Beside many such, CUDA refuses new streams and contexts.
MOST_KEPT = 4


@pytest.fixture(scope="module")
def in_layout(tmp_path_factory):
    """`in_layout(name)(function, *args)` returns every rank's result, and the log."""
    running = {}

    def get(name, device="cuda", **env):
        layout = layouts.LAYOUTS[name]
        layout = layout._replace(env=(*layout.env, *env.items()))
        key = (name, *env.items())
        if key in running and not running[key].sound:
            running.pop(key).close()
        if key not in running:
            if len(running) == MOST_KEPT:
                running.pop(next(iter(running))).close()
            running[key] = layouts.start(layout, tmp_path_factory.mktemp("layout"))

        def run(function, *args):
            outcomes = running[key].attempt(
                layouts.on_each_rank, layout.threads, device, function, *args, timeout=60
            )
            assert all(outcome.ok for outcome in outcomes), "\n".join(map(str, outcomes))
            return [value for outcome in outcomes for value in outcome.value], outcomes[0].stderr

        return run

    yield get
    for ranks in running.values():
        ranks.close()
