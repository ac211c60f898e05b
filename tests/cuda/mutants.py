"""Faults to put into a copy of the product's CUDA code, which the simulated driver must catch.

usage: mutants.py SOURCE_FOLDER TARGET_FOLDER

The copy holds them all, each behind `MUTANT`, so that one build serves.
"""

import sys
from pathlib import Path
from typing import NamedTuple


class Mutant(NamedTuple):
    edits: dict[str, str]  # Text that must occur once in the source, and what replaces it.
    scenario: str
    machine: str
    symptom: str = "wrong result"


MUTANTS = {
    "kernel_drops_a_wait": Mutant(
        {"!handshake.wait(instruction.peers,": "!MUTANT && !handshake.wait(instruction.peers,"},
        "slots_in_turn",
        "switch",
    ),
    "stream_drops_a_wait": Mutant(
        {
            "apply(in, {wait(sync_flags_.may_copy_in,": "if (!MUTANT) apply(in, "
            "{wait(sync_flags_.may_copy_in,"
        },
        "slots_in_turn",
        "shared_by_processes",
    ),
    "kernel_reuses_a_slot_early": Mutant(
        {"if (slice_ >= 2 &&": "if (!MUTANT && slice_ >= 2 &&"}, "slots_in_turn", "switch"
    ),
    "stream_reuses_a_slot_early": Mutant(
        {"if (step >= program.depth)": "if (!MUTANT && step >= program.depth)"},
        "slots_in_turn",
        "shared_by_processes",
    ),
    "stage_kernel_drops_a_wait": Mutant(
        {"flag = flags_.blocks[blockIdx.x]": "flag = flags_.blocks[MUTANT ? block() : blockIdx.x]"},
        "slots_in_turn",
        "one_queue_without_peers",
    ),
    "kernel_goes_on_after_an_abort": Mutant(
        {"greeted_ = true;": "greeted_ = true; sound = sound || MUTANT;"},
        "failure_beyond_a_neighbour",
        "dgx_1v",
        "the stream has run past a failed",
    ),
    "write_without_peer_access": Mutant(
        {
            "return result == CUDA_SUCCESS ||": "return MUTANT || result == CUDA_SUCCESS ||",
            # Otherwise the set-up would fault at its read, before it writes.
            "launch(device_.store,": "if (!MUTANT) launch(device_.store,",
        },
        "slots_in_turn",
        "three_without_peers",
        r"simulated GPU \d: .* writes .* without peer access",
    ),
}

SWITCH = """#include <cstdlib>
#include <cstring>

__attribute__((no_sanitize("thread"))) inline bool is_mutant(const char* name) {
  const char* picked = std::getenv("TEST_MUTANT");
  return picked != nullptr && std::strcmp(picked, name) == 0;
}
"""


def mutate(source: Path, target: Path) -> None:
    files = {path: path.read_text() for path in sorted(source.rglob("*")) if path.is_file()}
    for name, mutant in MUTANTS.items():
        for old, new in mutant.edits.items():
            places = [path for path, text in files.items() for _ in range(text.count(old))]
            if len(places) != 1:
                sys.exit(
                    f"the mutant {name} no longer applies: {source} has `{old}` in "
                    f"{len(places)} places, not one. Bring {__file__} up to date"
                )
            guarded = new.replace("MUTANT", f'is_mutant("{name}")')
            files[places[0]] = files[places[0]].replace(old, guarded)
    unit = ""
    for path, text in files.items():
        copy = target / path.relative_to(source.parent)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text)
        if path.suffix == ".cpp" and "absent" not in path.relative_to(source).parts:
            unit += f'#include "{copy}"\n'
    (target / "host_code.cpp").write_text(unit)
    (target / "switch.h").write_text(SWITCH)


if __name__ == "__main__":
    mutate(Path(sys.argv[1]), Path(sys.argv[2]))
