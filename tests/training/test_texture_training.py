"""The texture recipe and its loss."""

import numpy as np
import pytest
import skimage.data
import torch
from PIL import Image
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from nca_envs import TextureTask
from nca_policies import load
from nca_training import Callback, TextureLoss, evaluate, train
from nca_training.task_losses.discriminator import PatchDiscriminator
from nca_training.task_losses.texture import compute_transport_costs

SMALL = {"grid_size": 12, "channels": 8, "hidden": 16, "pool_size": 4, "rollout": (4, 6), "progress": False}


@pytest.fixture(scope="module")
def task():
    return TextureTask()


@pytest.fixture
def loss(task):
    torch.manual_seed(0)
    return TextureLoss(task.image)


def test_transport_costs_match_optimal_assignment():
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(12, 8))
    # With this shift, several sources have the same nearest target.
    sources = rng.permutation(targets) + 2 * rng.normal(size=8)
    costs = cdist(sources, targets, "sqeuclidean")
    expected = costs[linear_sum_assignment(costs)].mean()
    actual = compute_transport_costs(torch.tensor(sources) / 5, torch.tensor(targets) / 5).mean().item() * 25
    assert costs.min(1).mean() < 0.8 * expected
    assert actual == pytest.approx(expected, rel=0.1)


def test_loss_is_lowest_for_crop(task, loss):
    crop = torch.tensor(task.target)
    shuffled = crop.flatten(1)[:, torch.randperm(48 * 48)].view_as(crop)
    grids = torch.stack([crop, shuffled, crop.mean((1, 2), keepdim=True).expand_as(crop), torch.rand_like(crop)])
    crop_loss, *other_losses = (loss(grid[None], grid[None]).item() for grid in grids)
    assert crop_loss < 0.7 * min(other_losses)


@pytest.mark.parametrize("spatial_shape", [(8, 8), (9, 31), (100, 70)])
def test_loss_has_finite_gradient_at_empty_grid(loss, spatial_shape):
    grids = torch.zeros(2, 4, *spatial_shape, requires_grad=True)
    (gradient,) = torch.autograd.grad(loss(grids, grids).sum(), grids)
    assert gradient.isfinite().all()
    assert gradient[:, :3].abs().sum() > 0


def test_loss_isolates_diverged_grid(loss):
    grids = torch.rand(2, 3, 16, 16)
    grids[0, 0, 0, 0] = torch.nan
    assert loss(grids, grids).isfinite().tolist() == [False, True]
    assert loss.discriminator.weights.isfinite().all()


@pytest.mark.slow
def test_loss_reads_nothing_on_host(loss):
    grids = torch.zeros(2, 16, 48, 48, device="meta", requires_grad=True)
    (gradient,) = torch.autograd.grad(loss.to("meta")(grids, grids).sum(), grids)
    assert gradient.shape == grids.shape


def test_discriminator_gradient_points_toward_image(task):
    torch.manual_seed(0)
    discriminator = PatchDiscriminator(torch.tensor(task.image))
    too_red = (torch.tensor(task.target) + torch.tensor([0.3, 0, 0])[:, None, None])[None].requires_grad_()
    for _ in range(30):
        values = discriminator(too_red)
    (gradient,) = torch.autograd.grad(values.sum(), too_red)
    assert values.item() == 0
    assert gradient.sum((0, 2, 3)).argmax() == 0
    assert gradient[0, 0].sum() > 0


def test_saved_agent_carries_its_target(tmp_path):
    photograph = tmp_path / "photo.jpg"
    Image.fromarray(skimage.data.gravel()[:200, :300]).save(photograph)
    expected = TextureTask(target=photograph, target_size=80).pixels
    train("texture", target=photograph, target_size=80, updates=2, out=tmp_path / "run", **SMALL)
    photograph.unlink()
    env = load(tmp_path / "run" / "agent.safetensors").record.make_env()
    np.testing.assert_array_equal(env.unwrapped.task.pixels, expected)


def test_resumed_run_matches_uninterrupted_run(tmp_path):
    class Interrupt(Callback):
        def on_progress(self, run, status):
            if run.done == 3:
                raise KeyboardInterrupt

    expected = train("texture", updates=6, **SMALL).agent.state_dict()
    with pytest.raises(KeyboardInterrupt):
        train("texture", updates=6, out=tmp_path, callbacks=[Interrupt()], checkpoint_seconds=0, **SMALL)
    actual = train("texture", resume=tmp_path, progress=False).agent.state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_recipe_accepts_texture_task():
    run = train("texture", task=TextureTask(target="spots", grid_size=12, channels=4), updates=2, progress=False)
    assert run.agent.channels == 4


def test_other_recipe_explains_that_score_has_no_gradient():
    with pytest.raises(ValueError, match="the texture score has no gradient"):
        train("regenerate", task=TextureTask(grid_size=12), updates=2, progress=False)


@pytest.mark.slow
def test_training_learns_stripes():
    settings = SMALL | {"grid_size": 24, "hidden": 32, "rollout": (12, 20), "pool_size": 32}
    run = train("texture", target="stripes", updates=300, **settings)
    assert evaluate(run, episodes=4, families=(), probes=False, progress=False).result["mean_score"] > 0.1


@pytest.mark.slow
def test_shipped_agent_keeps_score_on_wide_grid_after_long_episode():
    report = evaluate("texture-bptt", episodes=8, families=(), progress=False, grid_size=96, max_episode_steps=1280)
    assert report.result["mean_score"] > 0.85
