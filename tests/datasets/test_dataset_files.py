"""The variants of a dataset file that are accepted, and those that are rejected."""

import io
import subprocess
import sys
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from dataset_fixtures import ROW_COUNT, assert_expected_transitions, make_valid_arrays, write_file

from d4rl_lite import DatasetError, get_dataset, indexing, qlearning_dataset
from d4rl_lite.__main__ import main

FLAG_KEYS = ("terminals", "timeouts")
both_formats = pytest.mark.parametrize("suffix", [".hdf5", ".npz"])


def transform_arrays(function, *keys):
    arrays = make_valid_arrays()
    return arrays | {key: function(arrays[key]) for key in keys or arrays}


def omit_keys(*keys):
    return {key: values for key, values in make_valid_arrays().items() if key not in keys}


def replace_value(key, index, value):
    arrays = transform_arrays(np.float64, key)
    arrays[key][index] = value
    return arrays


GYMNASIUM_FLAGS = {"terminations": make_valid_arrays()["terminals"], "truncations": make_valid_arrays()["timeouts"]}
VARIANTS = {
    "unchanged": make_valid_arrays(),
    "float64": transform_arrays(np.float64),
    "big-endian": transform_arrays(lambda values: values.astype(">f4")),
    "column-major": transform_arrays(np.asfortranarray),
    "float flags": transform_arrays(np.float16, *FLAG_KEYS),
    "integer flags and rewards": transform_arrays(np.int64, "rewards", *FLAG_KEYS),
    "shape (N, 1)": transform_arrays(lambda values: values[:, None], "rewards", *FLAG_KEYS),
    "actions of shape (N,)": transform_arrays(np.ravel, "actions"),
    "extra keys and groups": make_valid_arrays()
    | {"infos/qpos": np.full(5, np.nan), "metadata/algorithm": np.array([b"SAC"])},
    "Gymnasium's names": omit_keys(*FLAG_KEYS) | GYMNASIUM_FLAGS,
    "both names": make_valid_arrays() | GYMNASIUM_FLAGS,
    "no timeouts": omit_keys("timeouts"),
}
INVALID_DATASETS = {
    "Missing key 'rewards'.*found.*'actions'": omit_keys("rewards"),
    "Missing key 'terminals'": omit_keys("terminals") | {"dones": make_valid_arrays()["terminals"]},
    "'actions' has 11 rows, 'observations' has 12": transform_arrays(lambda values: values[1:], "actions"),
    "'observations' has no rows": transform_arrays(lambda values: values[:0]),
    "'observations' has NaN in row 9, column 2": replace_value("observations", (9, 2), np.nan),
    "'rewards' has infinity.* in row 5": replace_value("rewards", 5, -np.inf),
    "'actions' has .*too large for float32, in row 1": replace_value("actions", 1, 1e300),
    "'terminals' has 0.99 in row 2": replace_value("terminals", 2, 0.99),
    "'timeouts' has NaN in row 4": replace_value("timeouts", 4, np.nan),
    "Episode boundaries are unknown": omit_keys("timeouts", "next_observations"),
    "'next_observations' has 2 columns": transform_arrays(lambda values: values[:, :2], "next_observations"),
    r"'observations' has the shape \(12, 4, 4, 3\)": make_valid_arrays()
    | {"observations": np.zeros((ROW_COUNT, 4, 4, 3), np.uint8)},
    r"'rewards' has the shape \(12, 2\)": make_valid_arrays() | {"rewards": np.zeros((ROW_COUNT, 2))},
    r"'rewards' has the shape \(\)": make_valid_arrays() | {"rewards": np.array(1.0)},
    "'rewards' has the type .*real numbers": transform_arrays(lambda values: values.astype("S8"), "rewards"),
    "'terminals' and 'terminations' .* differ in row 3": make_valid_arrays() | {"terminations": np.zeros(ROW_COUNT)},
}


@pytest.mark.parametrize("compress", [False, True])
@both_formats
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_gives_the_same_transitions(tmp_path, variant, suffix, compress):
    assert_expected_transitions(get_dataset(write_file(tmp_path / f"data{suffix}", VARIANTS[variant], compress)))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_is_accepted_as_lists(variant):
    assert_expected_transitions({key: values.tolist() for key, values in VARIANTS[variant].items()})


@both_formats
@pytest.mark.parametrize("dtype", [bool, np.uint8, np.float16])
def test_any_real_type_of_reward_becomes_float32(tmp_path, suffix, dtype):
    rewards = np.arange(ROW_COUNT) % 2
    raw = get_dataset(write_file(tmp_path / f"data{suffix}", make_valid_arrays() | {"rewards": rewards.astype(dtype)}))
    np.testing.assert_array_equal(raw["rewards"], rewards.astype(np.float32), strict=True)


@pytest.mark.parametrize("name", ["my robot's data.h5", "DATA.HDF5", "données {0}.NPZ", "hopper-medium-v2.npz"])
def test_path_may_have_a_tilde_spaces_and_capitals(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_file(tmp_path / name, make_valid_arrays())
    assert_expected_transitions(get_dataset(f"~/{name}"))


@both_formats
@pytest.mark.parametrize("message", INVALID_DATASETS)
def test_invalid_file_is_rejected_with_its_name_and_the_cause(tmp_path, monkeypatch, message, suffix):
    monkeypatch.setattr(indexing, "BLOCK_SIZE", 4)  # Rows must be counted from the file's start, not the block's.
    with pytest.raises(DatasetError, match=f"data{suffix}: .*{message}"):
        get_dataset(write_file(tmp_path / f"data{suffix}", INVALID_DATASETS[message]))


INVALID_DICTS = INVALID_DATASETS | {
    "'actions' is not an array with rows of one size": make_valid_arrays() | {"actions": [[0.0], [0.0, 1.0]]},
    "a dict of arrays, not a list": [make_valid_arrays()],
}


@pytest.mark.parametrize("message", INVALID_DICTS)
def test_invalid_dict_is_rejected(message):
    with pytest.raises(DatasetError, match=message):
        qlearning_dataset(INVALID_DICTS[message])


def test_group_of_actions_is_rejected(tmp_path):
    path = write_file(tmp_path / "data.h5", omit_keys("actions") | {"actions/torque": np.zeros(ROW_COUNT)})
    with pytest.raises(DatasetError, match="'actions' is a group"):
        get_dataset(path)


def test_pickled_objects_are_never_loaded(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    objects = np.array([Marker()] * ROW_COUNT)
    assert_expected_transitions(
        get_dataset(write_file(tmp_path / "extra.npz", make_valid_arrays() | {"infos": objects}))
    )
    with pytest.raises(DatasetError, match="'actions' holds pickled"):
        get_dataset(write_file(tmp_path / "needed.npz", make_valid_arrays() | {"actions": objects}))
    assert not (tmp_path / "unpickled").exists()


@both_formats
@pytest.mark.parametrize("fraction", [0.0, 0.01, 0.5, 0.99])
def test_truncated_file_is_rejected(tmp_path, suffix, fraction):
    path = write_file(tmp_path / f"data{suffix}", make_valid_arrays())
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(DatasetError, match=f"data{suffix}: .*truncated"):
        get_dataset(path)


@pytest.mark.parametrize("compress", [False, True])
def test_corrupt_npz_file_is_rejected_or_read_correctly(tmp_path, compress):
    path = write_file(tmp_path / "data.npz", omit_keys("timeouts"), compress)
    content = path.read_bytes()
    rejected_count = 0
    for index in np.random.default_rng(0).choice(len(content), 200, replace=False):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x55]) + content[index + 1 :])
        try:
            raw = get_dataset(path)
        except DatasetError:
            rejected_count += 1
        else:
            assert_expected_transitions(raw)
    assert rejected_count > 100


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.hdf5", "absent.hdf5: No such file"),
        ("hopper-meduim-v2", "Did you mean hopper-medium-v2"),
        ("data.pkl", "Not an .hdf5, .h5 or .npz file"),
        (".", "Not an .hdf5, .h5 or .npz file"),
    ],
)
def test_invalid_source_is_rejected(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    Path("data.pkl").touch()
    with pytest.raises(DatasetError, match=message):
        get_dataset(source)


@both_formats
@pytest.mark.parametrize(("row_count", "size"), [(100_000_001, 1), (1_000_000, 5_000)])
def test_file_above_the_size_limit_is_rejected_from_its_headers(tmp_path, suffix, row_count, size):
    path = tmp_path / f"huge{suffix}"
    shapes = {key: (row_count, size) if "observations" in key else (row_count,) for key in make_valid_arrays()}
    if suffix == ".npz":
        with zipfile.ZipFile(path, "w") as archive:
            for key, shape in shapes.items():
                header = io.BytesIO()
                np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
                archive.writestr(f"{key}.npy", header.getvalue())
    else:
        with h5py.File(path, "w") as file:
            for key, shape in shapes.items():
                file.create_dataset(key, shape, np.float32, chunks=True)
    with pytest.raises(DatasetError, match=f"{row_count:,} rows.*limit is 100,000,000 rows and 32 GiB"):
        get_dataset(path)


@both_formats
def test_reading_needs_little_more_memory_than_the_data(tmp_path, suffix):
    path = write_file(tmp_path / f"data{suffix}", transform_arrays(lambda values: np.repeat(values, 50_000, axis=0)))
    qlearning_dataset(get_dataset(path))  # NumPy's lazy imports would count towards the peak.
    tracemalloc.start()
    try:
        data = qlearning_dataset(get_dataset(path))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * sum(values.nbytes for values in data.values())


def test_check_counts_episodes_and_returns(tmp_path, capsys):
    main(["check", str(write_file(tmp_path / "data.h5", omit_keys("next_observations")))])
    summary = dict(map(str.strip, line.split(":")) for line in capsys.readouterr().out.splitlines())
    assert (summary["rows"], summary["transitions"]) == ("12", "10")
    assert summary["episodes"] == "3 (1 terminated, 2 truncated)"
    assert summary["returns"] == "min 6, mean 16, max 27"


def test_check_gives_no_returns_for_a_shuffled_buffer(tmp_path, capsys):
    main(["check", str(write_file(tmp_path / "data.h5", transform_arrays(lambda values: values[::-1])))])
    summary = capsys.readouterr().out
    assert "shuffled" in summary and "returns" not in summary


def test_check_reports_an_error_in_one_line(tmp_path):
    path = write_file(tmp_path / "data.npz", replace_value("rewards", 5, np.nan))
    command = [sys.executable, "-m", "d4rl_lite", "check", str(path)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, f"error: {path}: 'rewards' has NaN in row 5.\n")
