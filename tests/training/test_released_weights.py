"""A leaderboard record of release 0.2 may name a pretrained agent, so the package keeps that release's weights."""

import pytest

from nca_policies.serialization.agent_file import list_pretrained
from nca_training.leaderboard.migration import locate_shipped_weights
from nca_training.leaderboard.weights import hash_stored_weights

# The prefix of each pretrained agent's `weights_sha256` at 2df546c. Never update it: copy the file to pretrained/0.2/.
RELEASED_HASHES = {
    "attack-ppo": "1f4d27437fdc",
    "brainca-cartpole-recurrent": "4c36adbea5a8",
    "brainca-lander-recurrent": "18ee816a998f",
    "brainca-lander-senses": "a762d4f9b47a",
    "brainca-lander": "eaea745b6eb7",
    "brainca-pattern": "55490f61e2be",
    "grow-bptt": "b11148c3f854",
    "grow-morphogen-ppo": "939296612e39",
    "grow-ppo": "3882d62248af",
    "isotropic-bptt": "9fffb3bfb641",
    "mlp-lander": "17b093285feb",
    "morph-bptt": "6f28d8a4d929",
    "pattern-ppo": "ba093444f50d",
    "persist-bptt": "bb34280358af",
    "persist-ppo": "48d90283f94b",
    "regenerate-bptt": "337dbfedaf8a",
    "regenerate-env-reward": "a37b66c856e6",
    "regenerate-ppo": "b68f8992d376",
    "regenerate3d-bptt": "c6d5b0ef02f3",
    "regrow-bptt": "24f75715a17c",
    "regrow-ppo": "a898d054fc03",
    "steward-ppo": "a72a46776271",
    "steward-v1-ppo": "3968f8d5b54f",
    "surgeon-ppo": "9a11d782f380",
}


@pytest.mark.parametrize(("name", "prefix"), RELEASED_HASHES.items())
def test_run_without_hash_resolves_to_released_weights(name, prefix):
    assert hash_stored_weights(locate_shipped_weights({"version": 2}, {"agent": name})).startswith(prefix)


def test_run_with_hash_resolves_to_current_weights():
    run = {"agent": "surgeon-ppo", "weights_sha256": "0"}
    assert locate_shipped_weights({"version": 2}, run) == list_pretrained()["surgeon-ppo"]


@pytest.mark.parametrize(("name", "release"), [("regenerate-bptt", "0.1"), ("surgeon-ppo", "0.2")])
def test_version_1_run_resolves_to_earliest_weights(name, release):
    assert locate_shipped_weights({"version": 1}, {"agent": name}).parent.name == release
