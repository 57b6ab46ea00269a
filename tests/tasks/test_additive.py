"""The additive model: the bounds of its stages, what they recover, and what whole runs learn."""

import copy
import functools
import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, softmax
from sklearn.metrics import r2_score, roc_auc_score

import fedsketch
from experiments import tables
from fedsketch.cli import main
from fedsketch.tasks.tables import additive
from fedsketch.tasks.tables.additive import Additive, grid, slots
from fedsketch.tasks.tables.additive.distributions import Distribution

STAGES = [*additive.stages(), *additive.final_stages()]
NASTY = torch.tensor([torch.nan, torch.inf, -torch.inf, 3e38, -3e38, 1e-45, 0.0, -0.0, 1.0, 50.0])
NORMAL, HEAVY, DATE, GAPS, CODE, EMPTY = range(6)


def table(rows, classes, seed=0):
    draw = np.random.default_rng(seed)
    columns = [draw.normal(50, 10, rows), draw.lognormal(5, 2, rows), draw.integers(19_000, 19_365, rows)]
    columns += [np.where(draw.random(rows) < 0.3, np.nan, draw.normal(size=rows)), draw.zipf(1.5, rows) % 500]
    numbers = np.stack([*columns, np.full(rows, np.nan)], 1)
    hashes = np.where(np.isnan(numbers), 0, (np.nan_to_num(numbers).astype(int) + 9) * 40_503 % 2**31)
    target = torch.tensor(draw.integers(classes, size=rows)) if classes else torch.tensor(columns[NORMAL]).float()
    return torch.tensor(numbers).float(), torch.tensor(hashes).int(), target


def set_up(batch, classes, units=None, seed=0):
    """After the stages before training, with the noise that they have at an epsilon of 3."""
    model, noise = Additive([c == CODE for c in range(6)], classes or None), torch.Generator().manual_seed(seed)
    for stage in additive.stages():
        total = stage.bounded_sum(model, batch, torch.arange(len(batch[0])) if units is None else units)
        assert len(total) == stage.cells(model) <= stage.most_cells(model)
        deviation = 1.39 / stage.share**0.5
        stage.apply(model, stage.finish(model, total + deviation * torch.randn(len(total), generator=noise), deviation))
    model.linear.weight.data.normal_(0, 0.01, generator=noise)
    return model.requires_grad_(False)


@functools.cache
def honest(classes):
    return set_up(table(8000, classes), classes)


def models(classes):
    """An honest one, then each of its tensors spoilt alone, and then all of them at once."""
    yield honest(classes)
    draw, names = torch.Generator().manual_seed(0), list(honest(classes).state_dict())
    for spoilt in [*([name] for name in names), names, names]:
        model = copy.deepcopy(honest(classes))
        for name in spoilt:
            x = model.state_dict()[name]
            if x.is_floating_point():
                x.copy_(NASTY[torch.randint(len(NASTY), x.shape, generator=draw)])
            else:
                x.copy_(
                    torch.randint(-32768, 32768, x.shape, generator=draw) * (torch.rand(x.shape, generator=draw) < 0.05)
                )
        yield model


def nasty_rows(rows, classes):
    draw = torch.Generator().manual_seed(rows)
    numbers = NASTY[torch.randint(len(NASTY), (rows, 7), generator=draw)]
    hashes = torch.randint(2**31 - 1, (rows, 6), generator=draw).int() * (numbers[:, :6] != 1)
    return numbers[:, :6], hashes, torch.arange(rows) % classes if classes else numbers[:, 6]


def moved_by(stage, model, rows, apart=False):
    """How far a sum moves when these rows, of one unit or each of its own, are put among those of others."""
    others, units = table(30, model.classes), torch.arange(30) // 3
    ids = 10 + torch.arange(len(rows[0])) * apart
    *batch, joined = (torch.cat([a[:7], b, a[7:]]) for a, b in zip((*others, units), (*rows, ids), strict=True))
    return float((stage.bounded_sum(model, tuple(batch), joined) - stage.bounded_sum(model, others, units)).norm())


@pytest.mark.parametrize("classes", [0, 2, 5])
@pytest.mark.parametrize("stage", STAGES, ids=lambda stage: stage.name)
def test_a_unit_moves_a_sum_by_at_most_one_whatever_its_rows_and_the_model(stage, classes):
    alike = tuple(x.repeat_interleave(40, 0) for x in table(1, classes, seed=1))
    for model in models(classes):
        for rows in (nasty_rows(1, classes), nasty_rows(25, classes), alike):
            assert moved_by(stage, model, rows) <= 1 + 1e-9
    assert moved_by(stage, honest(classes), alike, apart=True) > 5


@pytest.mark.parametrize("most_rows", [torch.nan, torch.inf, -1.0, 0.0, 1e-30])
@pytest.mark.parametrize("classes", [0, 2, 5])
def test_no_bound_from_the_server_lets_a_unit_weigh_more(classes, most_rows):
    model = copy.deepcopy(honest(classes))
    model.store(
        {"most_rows": torch.tensor(most_rows), "radius": torch.tensor(most_rows), "offset": torch.tensor(-1e30)}
    )
    alike = tuple(x.repeat_interleave(3000, 0) for x in table(1, classes, seed=1))
    assert all(moved_by(stage, model, alike) <= 1 + 1e-9 for stage in STAGES[2:])


def test_a_rows_features_depend_on_no_other_row():
    numbers, hashes, _ = (torch.cat(parts) for parts in zip(table(2100, 2), nasty_rows(30, 2), strict=True))
    chosen = torch.tensor([2129, 0, 2110, 2047, 2048, 5, 2100])
    for model in models(2):
        among = model.features(numbers, hashes)[chosen]
        alone = torch.cat([model.features(numbers[row, None], hashes[row, None]) for row in chosen])
        assert torch.equal(among.nan_to_num().view(torch.int32), alone.nan_to_num().view(torch.int32))
        assert torch.equal(among.isnan(), alone.isnan())


def slots_in_float64(model, numbers, hashes):
    result = np.zeros((len(numbers), model.slots))
    buffers = (model.column, model.code, model.low, model.high, model.mean, model.scale)
    for slot, (column, code, low, high, mean, scale) in enumerate(zip(*(x.tolist() for x in buffers), strict=True)):
        for row, (value, hashed) in enumerate(
            zip(numbers[:, column].tolist(), hashes[:, column].tolist(), strict=True)
        ):
            is_number = np.isfinite(value) and column != CODE
            own = grid.IS_NUMBER if is_number else hashed % 2**16 if hashed else grid.IS_MISSING
            if high <= low:
                result[row, slot] = ((own == code) - mean) * scale
            elif is_number:
                result[row, slot] = (min(max((value - low) / (high - low), 0), 1) - mean) * scale
    return result


def test_features_and_sums_match_a_slow_oracle():
    model, units = honest(2), torch.arange(70) // 4
    numbers, hashes, target = batch = tuple(map(torch.cat, zip(table(50, 2, 3), nasty_rows(20, 2), strict=True)))
    slots, weights = slots_in_float64(model, numbers, hashes), 1 / np.bincount(units)[units]
    features = slots @ model.basis.double().numpy() * model.basis_scale.numpy() * 4096
    assert np.abs(model.features(numbers, hashes).numpy() - features).max() < 2e-3 * np.abs(features).max()

    used = slots[:, model.scale > 0]
    moment = (used.T * weights / np.maximum((used**2).sum(1), float(model.radius) ** 2)) @ used
    expected = (moment * np.where(np.eye(len(moment)), 1, 2**0.5))[np.triu_indices(len(moment))]
    assert STAGES[2].bounded_sum(model, batch, units).numpy() == pytest.approx(expected, abs=2e-3)

    risks = expit(features @ model.linear.weight[0].numpy() + float(model.offset))
    terms = np.stack([target.numpy() - risks, 2 * risks * (1 - risks)], 1)
    expected = weights @ (terms / np.linalg.norm(terms, axis=1, keepdims=True).clip(1))
    assert STAGES[3].bounded_sum(model, batch, units).numpy() == pytest.approx(expected, abs=1e-2)


def test_kinds_quantiles_and_frequent_codes_are_recovered():
    model, (numbers, hashes, _) = honest(0), table(8000, 0)
    kinds = [[1, 0, 0]] * 3 + [[0.7, 0, 0.3], [0, 1, 0], [0, 0, 1]]
    assert model.kind_shares.numpy() == pytest.approx(np.array(kinds), abs=0.03)
    for column in (NORMAL, HEAVY, DATE, GAPS):
        values, levels = numbers[:, column][numbers[:, column].isfinite()], [10, 25, 50, 75, 90]
        ranks = (values[:, None] <= model.quantiles[column, levels]).float().mean(0)
        assert (100 * ranks).tolist() == pytest.approx(levels, abs=7)
    codes, counts = (hashes[:, CODE] % 2**16).unique(return_counts=True)
    found = set(model.code[(model.column == CODE) & (model.code >= 0)].tolist())
    assert set(codes[counts > 150].tolist()) <= found and not found & set(codes[counts < 5].tolist())
    assert [model.label_mean, model.label_scale] == pytest.approx([50, 10], abs=1.5)
    assert model.units == pytest.approx(8000, rel=0.02) and model.mean_rows == model.most_rows == 1


def test_people_are_counted_and_not_their_rows():
    model = set_up(table(9000, 2), 2, torch.arange(9000) // 3)
    assert [model.units, model.mean_rows, model.most_rows] == pytest.approx([3000, 3, 3], rel=0.03)


def test_a_few_hundred_rows_give_a_column_knots_across_its_range():
    for seed in range(10):
        model = set_up(table(300, 2, seed), 2, seed=seed)
        ramps = (model.column == NORMAL) & (model.high > model.low)
        assert model.low[ramps].min() < 45 and model.high[ramps].max() > 55


def visits(people, seed):
    """Inputs, and each row's true score. People with more rows have higher ones, which the inputs do not show."""
    draw = np.random.default_rng(seed)
    person = np.repeat(np.arange(people), draw.choice([1, 1, 1, 5], people))
    z, code, gap = draw.normal(size=(3, len(person))), draw.zipf(1.5, len(person)) % 300, draw.random(len(person)) < 0.3
    columns = {
        "person": person,
        "day": (np.datetime64("2022-01-01") + (z[0] * 200).astype(int)).astype(str),
        "cost": np.exp(5 + 2.5 * z[1]).round(2),
        "fever": np.where(gap, np.nan, 37 + z[2] / 2).round(1),
        "code": code,
        "empty": np.nan,
    }
    score = 0.8 * (z[0] + z[1]) + np.where(gap, 2, 0.5 * z[2] ** 2) + code % 2 + (np.bincount(person)[person] > 1)
    return pd.DataFrame(columns), score - 2


def labelled(people, seed, kind):
    """With the true expectations, which no model reaches, since they know how many rows a person has."""
    (frame, score), draw = visits(people, seed), np.random.default_rng(seed + 100)
    if kind == "number":
        return frame.assign(y=1000 * np.exp(0.3 * score) * draw.gamma(10, 0.1, len(score))), 1000 * np.exp(0.3 * score)
    logits = np.stack([0 * score, score - 3] if kind == "two" else [-score, 0 * score + 0.5, score, 2 * score - 3], 1)
    return frame.assign(y=(logits + draw.gumbel(size=logits.shape)).argmax(1)), softmax(logits, 1)


def run_on(folder, kind, *flags):
    frame, _ = labelled(4000, 0, kind)
    (folder / "sites").mkdir()
    for site, rows in frame.groupby(frame.person % 4):
        rows.to_csv(folder / "sites" / f"{site}.csv", index=False)
    flags += ("--task=csv", "--label=y", "--person-column=person", "--categorical=code", "--repeatable-noise")
    assert main(["run", *flags, f"--data-dir={folder / 'sites'}", f"--out={folder / 'run'}", "--device=cpu"]) == 0
    test, best = labelled(10_000, 1, kind)
    return test.y.to_numpy(), best, fedsketch.load(folder / "run").predict(test)


@pytest.mark.parametrize("noise", ["server", "shared", "worker"])
def test_risks_of_a_rare_class_rank_well_and_match_the_rate_of_the_rows(tmp_path, noise):
    truth, best, rows = run_on(tmp_path, "two", "--classes=0,1", f"--noise={noise}")
    score = roc_auc_score(truth, rows.probability_1)
    assert score > roc_auc_score(truth, best[:, 1]) - 0.06 > 0.7
    assert rows.probability_1.mean() == pytest.approx(truth.mean(), rel=0.12)
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    low, high = summary["held_out"]["intervals"]["auroc"]
    assert low < score < high and summary["epsilon"] <= 3 and summary["rounds"] <= 30


def test_many_classes_are_told_apart_and_have_their_shares(tmp_path):
    truth, best, rows = run_on(tmp_path, "many", "--classes=0,1,2,3")
    shares = np.bincount(truth) / len(truth)
    assert (rows.prediction.astype(int) == truth).mean() > (best.argmax(1) == truth).mean() - 0.07 > shares.max() + 0.1
    assert rows.filter(like="probability").mean().tolist() == pytest.approx(shares, abs=0.02)


def test_a_skewed_number_is_predicted_in_its_own_units(tmp_path):
    truth, best, rows = run_on(tmp_path, "number")
    assert r2_score(truth, rows.prediction) > 0.7 * r2_score(truth, best) > 0.4
    assert rows.prediction.mean() == pytest.approx(truth.mean(), rel=0.05)


def test_the_experiment_scores_a_folders_job_beside_pooled_models(tmp_path):
    (tmp_path / "sites").mkdir()
    for seed, name in enumerate(["sites/north.csv", "test.csv"]):
        labelled(500, seed, "number")[0].to_csv(tmp_path / name, index=False)
    (tmp_path / "job.toml").write_text('label = "y"\nignore = "person,day"\ncategorical = "code"\nepsilon = 30\n')
    (row,) = tables.main([str(tmp_path), "--runs=1"]).itertuples()
    assert 0.1 < row.score < 0.7 and 0.1 < row.trees < 0.7 and row.linear < row.trees


@pytest.mark.parametrize(("values", "counts", "mean"), [([1, 8e6], [300, 110], 1), ([1, 3, 4e3], [600, 600, 110], 2)])
def test_a_bin_that_noise_has_made_up_does_not_count_among_a_units_rows(values, counts, mean):
    lows = np.array(values, dtype=float)
    assert slots._rows(Distribution(lows, lows + 0.5, np.array(counts, dtype=float)), 26) == (mean, values[-2])


def test_such_a_bin_does_not_set_the_labels_scale_and_a_real_tail_does():
    lows = np.append(np.arange(100.0), 1e4)
    scales = [slots._label(Distribution(lows, lows + 1, np.append(np.full(100, 5.0), n)), 8)[1] for n in (30, 100)]
    assert scales[0] == pytest.approx(29, abs=1) and scales[1] > 3000
