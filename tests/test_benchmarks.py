"""The benchmark sweep leaves no public call out."""

import public_calls

from benchmarks import calls, chains, identities


def test_the_sweep_has_every_public_call():
    swept = {name.split(",")[0] for name in (*calls.CALLS, *identities.CALLS)}
    swept |= {f"StateSpaceModel.{name}" for name in chains.OTHER_CALLS}
    missing = {
        name
        for name in public_calls.CALLS
        if name not in swept and (name.split(".")[1:] or [name])[0] not in swept
    }
    # These are timed as `covariance_matrix`, as `variance`, and in a training step.
    assert missing == {"Structure.to_dense", "Structure.diagonal", "unconstrain"}
