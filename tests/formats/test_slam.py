import gzip
import pickle
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.transform import Rotation

import factorgraphs as fg
from factorgraphs.formats import FormatWarning
from tests import shared

FILE_NAME = "graph.g2o"
UNIT = "1 0 0 1 0 1"
EDGE = f"EDGE_SE2 0 1 1 0 0 {UNIT}\n"
FLAT = f"""\
# Every 2D record, in no good order.
EDGE_SE2 30 7 -1.1 0.1 0.05 4 1 0.5 5 0.25 6
VERTEX_SE2 30 1 0 0
VERTEX_SE2 7 0.1 0 0.1
VERTEX_XY 12 2 2
EDGE_SE2_XY 7 12 2.1 1.9 2 0.5 3
EDGE_BEARING_SE2_XY 30 12 1.1 44.72136
EDGE_PRIOR_SE2 7 0 0.3 0.4 {UNIT}
EDGE_PRIOR_SE2_XY 30 1 0.2 2 0 3
EDGE_PRIOR_XY 12 2 2.5 1 0 1
ROBOTLASER1 0 -1.57 3.14
"""


def words(*arrays):
    return " ".join(repr(x) for array in arrays for x in np.ravel(array).tolist())


def dense(size, seed=0):
    root = np.random.default_rng(seed).normal(size=(size, size))
    return root @ root.T + np.eye(size)


def upper(matrix):
    return matrix[np.triu_indices(len(matrix))]


def cost(graph):
    """At the initial values."""
    values = {v: graph.initial(v) for factor in graph.factors for v in factor.scope}
    return sum((factor.noise.whiten(factor.evaluate(values)) ** 2).sum() / 2 for factor in graph.factors)


def half_square(error, information):
    return np.asarray(error) @ information @ error / 2


def poses(count):
    return [fg.SE3.exp(step) for step in np.random.default_rng(1).normal(size=(count, 6))]


def test_every_2d_record(read):
    graph = read(FLAT)
    assert {name: ids.tolist() for name, ids in graph.ids.items()} == {"poses": [7, 30], "landmarks": [12]}
    a, b, mark = fg.SE2([0.1, 0, 0.1]), fg.SE2([1, 0, 0]), np.array([2.0, 2])
    expected = [
        half_square(
            fg.SE2([-1.1, 0.1, 0.05]).local(b.between(a)), [[4, 1, 0.5], [1, 5, 0.25], [0.5, 0.25, 6]]
        ),
        half_square(a.inverse() @ mark - [2.1, 1.9], [[2, 0.5], [0.5, 3]]),
        44.72136 * (np.arctan2(2, 1) - 1.1) ** 2 / 2,
        half_square(fg.SE2([0, 0.3, 0.4]).local(a), np.eye(3)),
        3 * 0.2**2 / 2,
        0.5**2 / 2,
    ]
    assert cost(graph) == pytest.approx(sum(expected))
    assert [graph.lines(factor).tolist() for factor in graph.factors] == [[2], [6], [7], [8], [9], [10]]


def test_every_3d_record_with_dense_information_and_a_sensor_offset(read, tmp_path):
    (x, y, edge, prior, sensor), mark, seen = poses(5), np.array([1.0, 2, 3]), np.array([0.5, -1, 2])
    graph = read(f"""
        VERTEX_SE3:QUAT 0 {words(x.values)}
        VERTEX_SE3:QUAT 1 {words(y.translation, -2 * y.rotation.values)}
        VERTEX_TRACKXYZ 2 1 2 3
        PARAMS_SE3OFFSET 4 0 0 0 0 0 0 1
        PARAMS_SE3OFFSET 3 {words(sensor.values)}
        EDGE_SE3:QUAT 0 1 {words(edge.values, upper(dense(6)))}
        EDGE_SE3_TRACKXYZ 1 2 3 {words(seen, upper(dense(3)))}
        EDGE_SE3_TRACKXYZ 0 2 4 {words(seen, upper(dense(3)))}
        EDGE_SE3_PRIOR 0 3 {words(prior.values, upper(dense(6, 1)))}
        EDGE_SE3_XYZ_PRIOR 1 3 {words(seen)} {UNIT}
        EDGE_SE3_PRIORXYZ 0 {words(seen)} {UNIT}
        EDGE_POINTXYZ_PRIOR 2 {words(seen)} {UNIT}
    """)
    expected = [
        half_square(edge.local(x.between(y)), dense(6)),
        half_square((y @ sensor).inverse() @ mark - seen, dense(3)),
        half_square(x.inverse() @ mark - seen, dense(3)),
        half_square(prior.local(x @ sensor), dense(6, 1)),
        *(half_square(point - seen, np.eye(3)) for point in (y.translation, x.translation, mark)),
    ]
    assert cost(graph) == pytest.approx(sum(expected), rel=1e-12)
    fg.write(graph, tmp_path / "again.g2o")
    assert cost(fg.read(tmp_path / "again.g2o")) == pytest.approx(sum(expected), rel=1e-12)


def test_the_convention_of_g2o_covers_priors(read):
    x, prior = poses(2)
    text = f"""VERTEX_SE3:QUAT 0 {words(x.values)}
        PARAMS_SE3OFFSET 0 0 0 0 0 0 0 1
        EDGE_SE3_PRIOR 0 0 {words(prior.values, upper(dense(6)))}"""
    error = prior.between(x).values
    error[3:] *= np.sign(error[6])
    graph = read(text, reader=lambda path: fg.read(path, convention="g2o"))
    assert cost(graph) == pytest.approx(half_square(error[:6], dense(6)))


@pytest.mark.parametrize(
    ("extra", "first"),
    [
        ("", 0),
        ("VERTEX_SE2 0 5 0 0\nVERTEX_SE2 1 9 0 0", 5),
        ("VERTEX_SE2 1 9 0 0", 8),
        ("VERTEX_SE2 0 5 0 0\nVERTEX_SE2 1 9 0 0\nFIX 1", 8),
        ("FIX 1", -1),
        (f"VERTEX_SE2 0 5 0 0\nEDGE_PRIOR_SE2 1 3 0 0 {UNIT}", 2),
    ],
)
def test_what_is_held(read, extra, first):
    assert_allclose(
        fg.most_probable(read(EDGE + extra))["poses"], [[first, 0, 0], [first + 1, 0, 0]], atol=1e-7
    )


def test_ids_keep_64_bits_through_copies_and_files(read, tmp_path):
    first = (ord("a") << 56) + 1
    graph = pickle.loads(pickle.dumps(read(f"EDGE_SE2 {first + 1} {first} 1 0 0 {UNIT}").copy()))
    assert graph.by_id("poses", first + 1).name == "poses[1]"
    with pytest.raises(fg.ModelError, match="None of the poses has the id 3"):
        graph.by_id("poses", [first, 3])
    graph.real("new", 2, initial=[1, 2])
    fg.write(graph, tmp_path / "out.g2o")
    ids = fg.read(tmp_path / "out.g2o").ids
    assert (ids["poses"].tolist(), ids["landmarks"].tolist()) == ([first, first + 1], [first + 2])


def test_loop_closures_are_told_by_rank(read):
    text = "".join(f"EDGE_SE2 {i} {j} 1 0 0 {UNIT}\n" for i, j in [(0, 10), (0, 20), (20, 10)])
    graph = read(text, reader=lambda path: fg.read(path, loop_loss=fg.Huber(2.0)))
    assert [(graph.lines(f).tolist(), f.loss) for f in graph.origins] == [
        ([1, 3], None),
        ([2], fg.Huber(2.0)),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("EDGE_SE2_MIXTURE 0 1", "no record 'EDGE_SE2_MIXTURE'"),
        (f"EDGE2 0 1 1 0 0 {UNIT}", "TORO"),
        ("EDGE_SE2 1 2 1 0 0 1 0 0", "takes 11 numbers, and this one has 8"),
        (f"EDGE_SE2 1 2 1 0 0 {UNIT} 1", "has 12"),
        (f"EDGE_SE2 1 2.5 1 0 0 {UNIT}", "an id must be a whole number"),
        (f"EDGE_SE2 1 {2**63} 1 0 0 {UNIT}", "an id must be a whole number"),
        (f"EDGE_SE2 1 2 1,5 0 0 {UNIT}", "found '1,5'"),
        (f"EDGE_SE2 1 2 nan 0 0 {UNIT}", "found 'nan'"),
        (f"EDGE_SE2 1 1 1 0 0 {UNIT}", "pose 1 to itself"),
        (f"EDGE_SE2 1 5 1 0 0 {UNIT}", "5 is a landmark, not a pose"),
        ("EDGE_SE2 1 2 1 0 0 1 2 0 1 0 1", "1 information matrix with a negative"),
        ("VERTEX_XY 5 0 1", "vertex 5 already has another value"),
        ("VERTEX_SE3:QUAT 2 0 0 0 0 0 0 1", "mixes 2D and 3D"),
        ("FIX 0 9", "vertex 9, which is not in the file"),
        ("FIX 0 1", "vertex 0, whose value is not in the file"),
    ],
)
def test_faults_name_their_line(read, line, message):
    with pytest.raises(fg.FormatError, match=f"line 4: .*{message}"):
        read(f"{EDGE}\r\nVERTEX_XY 5 0 0\n{line}\n{EDGE}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("VERTEX_SE3:QUAT 0 0 0 0 0 0 0 0", "line 1: a quaternion of zeros"),
        (f"EDGE_SE3_TRACKXYZ 0 1 2 0 0 0 {UNIT}", "line 1: .*no PARAMS_SE3OFFSET with the id 2"),
        ("# nothing", "no poses"),
    ],
)
def test_other_faults(read, text, message):
    with pytest.raises(fg.FormatError, match=message):
        read(text)


def test_repair_changes_only_indefinite_matrices(read):
    text = "EDGE_SE2 0 1 1 0 0 1 1 0 1 0 0\nEDGE_SE2 0 1 1 0 0 1 2 0 1 0 0.5"
    with pytest.warns(FormatWarning, match="repaired 1 information matrix .* line 2"):
        graph = read(text, reader=lambda path: fg.read(path, repair=True))
    singular, repaired = graph.origins[graph.factors[0]].information
    assert_array_equal(singular, [[1, 1, 0], [1, 1, 0], [0, 0, 0]])
    assert_allclose(np.linalg.eigvalsh(repaired), [0.5, 0.5, 3])


@pytest.mark.parametrize(
    "options", [{"keep_behind": True}, {"convention": "x"}, {"loop_loss": 3}, {"repair": "no"}]
)
def test_wrong_options(read, options):
    with pytest.raises(fg.ModelError, match=next(iter(options))):
        read(EDGE, reader=lambda path: fg.read(path, **options))


def test_toro_in_2d(read):
    text = "VERTEX2 0 0 0 0\nVERTEX 1 1 2 0.3\nEDGE2 0 1 1 0 0 4 1 5 6 0.5 0.25\n"
    expected = cost(read("VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 2 0.3\nEDGE_SE2 0 1 1 0 0 4 1 0.5 5 0.25 6"))
    assert cost(read(text, "a.txt")) == expected
    with pytest.warns(FormatWarning, match="left out 2 EQUIV lines") as caught:
        assert cost(read(text + "EQUIV 0 1\nEQUIV 1 0", "a.graph")) == expected
    assert len(caught) == 1


@pytest.mark.parametrize("information", [None, dense(6)])
def test_toro_in_3d(read, information):
    numbers = "" if information is None else words(upper(information))
    graph = read(
        f"VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 1 2 3 .3 -.7 2\nEDGE3 0 1 1 0 0 0 0 0 {numbers}", "a.graph"
    )
    pose = fg.SE3.from_parts([0, 2, 3], Rotation.from_euler("ZYX", [2, -0.7, 0.3]))
    assert cost(graph) == pytest.approx(
        half_square(pose.log(), np.eye(6) if information is None else information)
    )


@pytest.mark.parametrize(("tag", "name"), [("EDGE2", "a.txt"), ("EDGE2", "a.graph"), ("ODOMETRY", "a.txt")])
def test_square_roots_are_never_guessed(read, tag, name):
    text = f"{tag} 0 1 1 0 0 50 10 0 50 0 100"
    with pytest.raises(fg.FormatError, match=r"line 1: .*format='isam'"):
        read(text, name)
    graph = read(text, name, lambda path: fg.read(path, "isam"))
    assert_allclose(
        graph.origins[graph.factors[0]].information[0], [[2500, 500, 0], [500, 2600, 0], [0, 0, 1e4]]
    )


def test_bearings_and_ranges_among_toro_records(read, tmp_path):
    graph = read("VERTEX2 0 0 0 0\nBR 0 7 0.5 2 0.1 0.5\nBR 0 7 0.7 4 0.1 0.5\n", name="a.graph")
    solution = fg.most_probable(graph)
    assert_allclose(solution[graph.by_id("landmarks", 7)], 3 * np.array([np.cos(0.6), np.sin(0.6)]))
    assert solution.cost == pytest.approx(1 + 4)
    with pytest.raises(fg.FormatError, match="no 2D record for BearingRange"):
        fg.write(graph, tmp_path / "out.g2o")
    with pytest.raises(fg.FormatError, match=r"line 1.*must be positive"):
        read("BR 0 7 0.5 2 0 0.5\n", name="a.graph")


def test_square_roots_under_the_tags_of_g2o(read):
    text = "EDGE_SE2 0 1 1 0 0 10 0 0 10 0 10\nLANDMARK2 1 5 2 0 4 0 4\n"
    with pytest.raises(fg.FormatError, match="format='isam'"):
        read(text)
    graph = read(text, reader=lambda path: fg.read(path, format="isam"))
    assert fg.infer(graph)[graph.by_id("landmarks", 5)].cov[0, 0] == pytest.approx(1 / 100 + 1 / 16)


def test_victoria_park_holds_covariances(read):
    text = "ODOMETRY 0 2 1 0 0 0.04 0 0 0.01 0 0.25\nLANDMARK 2 1 3 4 0.4 0 0.4\n"
    graph = read(text, "park.txt")
    assert_allclose(fg.most_probable(graph)["landmarks"], [[4, 4]])
    assert_allclose(fg.infer(graph)["poses"].cov[1], np.diag([0.04, 0.01, 0.25]), atol=1e-12)
    assert isinstance(graph.factors[1], fg.LandmarkPosition)
    polar = read(text, "park.txt", lambda path: fg.read(path, bearing_range=True)).factors[1]
    assert_allclose([*polar.measured, *polar.noise.variances[0]], [np.arctan2(4, 3), 0.04, 0.4])
    with pytest.raises(fg.FormatError, match=r"line 3: .*same in every direction"):
        read(text + "LANDMARK 2 1 3 4 0.4 0 0.5", "park.txt", lambda path: fg.read(path, bearing_range=True))
    with pytest.raises(fg.FormatError, match=r"line 3: .*not positive definite"):
        read(text + "LANDMARK 2 1 3 4 0.4 1 0.4", "park.txt")


def test_a_file_is_written_with_the_digits_it_came_with(read, tmp_path):
    graph = read(FLAT + "FIX 12 30")
    graph.set_initial({"landmarks": [2, 2], graph.by_id("poses", 7): [1 / 3, 1e-300, 0.1]})
    fg.write(graph, tmp_path / "out.g2o.gz")
    text, again = gzip.decompress((tmp_path / "out.g2o.gz").read_bytes()), fg.read(tmp_path / "out.g2o.gz")
    assert b"EDGE_BEARING_SE2_XY 30 12 1.1 44.72136\n" in text
    assert text.endswith(b"FIX 12\nFIX 30\n")
    assert_array_equal(again.initial("poses"), graph.initial("poses"))
    assert cost(again) == cost(graph)


def built():
    graph, rng = fg.FactorGraph(), np.random.default_rng(0)
    marks = graph.real("marks", 2, 2, initial=rng.normal(size=(2, 2)))
    x = graph.variable("x", fg.SE2, (2, 2), initial=rng.normal(size=(2, 2, 3)))
    graph.add(fg.Between(x[0], x[1], [1, 0, 0.2], cov=dense(3)))
    graph.add(fg.Between(x[0, 0], x[0, 1], [1, 0, 0.2], information=np.diag([1, 0, 2])))
    graph.add(fg.LandmarkPosition(x, marks, rng.normal(size=(2, 2, 2)), sigma=[0.5, 2]))
    graph.add(fg.Bearing(x[1], marks, [0.1, 0.2], sigma=0.1))
    graph.add(fg.Prior(marks[0], [0, 1], sigma=3))
    graph.add(fg.Prior(x[1, 1], graph.initial(x[1, 1]), sigma=0))
    return graph, x[0], marks


def test_a_built_graph_keeps_its_cost(tmp_path):
    fg.write(built()[0], tmp_path / "out.g2o")
    again = fg.read(tmp_path / "out.g2o")
    assert cost(again) == pytest.approx(cost(built()[0]), rel=1e-13)
    assert again.factors[-1].scope[0] == again.by_id("poses", [5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda g, x, m: g.discrete("mode", 2), "'mode' is neither"),
        (lambda g, x, m: g.variable("y", fg.SE3), "'y' is neither"),
        (lambda g, x, m: g.variable("y", fg.SE2), "neither an initial value nor a factor"),
        (lambda g, x, m: g.add(fg.Range(x, m, 1.0, sigma=1)), "no 2D record for Range"),
        (lambda g, x, m: g.add(fg.Between(m[0], m[1], [0, 0], sigma=1)), "no 2D record"),
        (lambda g, x, m: g.add(fg.Normal(m[0], [0, 0], sigma=1)), "no 2D record"),
        (lambda g, x, m: g.add(fg.Prior(x, [0, 0, 0], sigma=[0, 1, 1])), "zero noise"),
        (lambda g, x, m: g.add(fg.Prior(x, [0, 0, 0], sigma=1, loss=fg.Huber())), "robust loss"),
        (lambda g, x, m: g.add(fg.Between(*x, [0, 0, 0], sigma=1, convention="g2o")), "both conventions"),
    ],
)
def test_what_g2o_cannot_hold(tmp_path, change, message):
    graph, x, marks = built()
    change(graph, x, marks)
    with pytest.raises(fg.FormatError, match=message):
        fg.write(graph, tmp_path / "out.g2o")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    [
        "tinyGrid3D.g2o", "w100.graph", "CSAIL.g2o", "MIT.g2o", "intel.g2o.gz", "input_INTEL.g2o.gz",
        "M3500.g2o.gz", "manhattan.g2o.gz", "manhattanOlson3500.g2o.gz", "city10000.g2o.gz",
        "sphere2500.g2o.gz", "parking-garage.g2o.gz", "w10000.graph.gz", "victoria_park.txt.gz",
        "torus3D.g2o.gz",
    ],
)  # fmt: skip
def test_public_pose_graphs(data, name):
    expected = shared.load_json("slam/expected.json")["datasets"][name]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*EQUIV", FormatWarning)
        graph = fg.read(data / "slam" / name, **{"bearing_range": True} if "victoria" in name else {})
    assert sum(map(len, graph.ids.values())) == expected["variables"]
    assert sum(factor.shape[0] for factor in graph.origins) == expected["edges"]
    solution = fg.most_probable(graph)
    assert solution.initial_cost == pytest.approx(expected["initial_cost"], rel=1e-9)
    assert solution.cost <= expected["best_cost"] * (1 + 1e-4)


def test_sphere_as_g2o_solves_it(data):
    solution = fg.most_probable(fg.read(data / "slam/sphere2500.g2o.gz", convention="g2o"))
    assert solution.initial_cost == pytest.approx(1273905.4495223633)
    assert solution.cost == pytest.approx(363.5746235, rel=2e-6)


def test_cubicle_needs_repair(data):
    with pytest.raises(fg.FormatError, match=r"line 5753: .*5,021 information matrices"):
        fg.read(data / "slam/cubicle.g2o.gz")
    with pytest.warns(FormatWarning, match="repaired 5,021"):
        fg.read(data / "slam/cubicle.g2o.gz", repair=True)


def test_the_ground_truth_of_manhattan_is_in_the_format_of_isam(data):
    path = data / "slam/manhattanOlson3500_groundtruth.txt.gz"
    for format in (None, "toro"):
        with pytest.raises(fg.FormatError, match="format='isam'"):
            fg.read(path, format)
    graph = fg.read(path, "isam")
    assert_allclose(graph.factors[0].noise.variances, [1 / 2500, 1 / 2500, 1e-4])
    assert fg.most_probable(graph).cost < 1e-2
