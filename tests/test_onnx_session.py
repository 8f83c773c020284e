"""ONNX sessions: ONNX Runtime's call forms, bad files and feeds, changing sizes, and control flow."""

import doctest
import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper

import dparrays as dpa
from dparrays import cli
from dparrays.onnx import InferenceSession, stages
from dparrays.planning import threads
from tests.support import DEVICE, assert_close, on_device, python


def parsed(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "own": 1]> {text}')


def session(model, *arguments, **options):
    model = parsed(model) if isinstance(model, str) else model
    return InferenceSession(model.SerializeToString(), *arguments, device=DEVICE, **options)


def agree(text, feeds):
    """With ONNX Runtime, on each of the feeds in turn."""
    model = parsed(text)
    ours, theirs = session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for feed in feeds:
        for y, expected in zip(ours.run(None, feed), theirs.run(None, feed), strict=True):
            np.testing.assert_allclose(y, expected, rtol=1e-6, strict=True)
    return ours


def floats(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, "float32")


@pytest.fixture
def translations(monkeypatch):
    made, translate = [], stages.Translation.translate
    monkeypatch.setattr(stages.Translation, "translate", lambda *given: made.append(translate(*given)))
    return made


SCALED = """scaled (float[n, 2] x, float[2] scale) => (float[n, 2] y, float[n, 2] z)
    <float[2] scale = {2, 3}> {
    y = Mul(x, scale)
    z = Add(y, y)
}"""


def test_the_example_in_its_docstring():
    (test,) = (t for t in doctest.DocTestFinder().find(InferenceSession) if t.examples)
    assert not doctest.DocTestRunner().run(test).failed


def test_it_describes_a_model_as_onnx_runtime_does():
    model = parsed(SCALED)
    helper.set_model_props(model, {"author": "nobody"})
    ours, theirs = session(model), onnxruntime.InferenceSession(model.SerializeToString())
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        found, expected = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (ours, theirs))
        assert found == expected
    for field, value in vars(ours.get_modelmeta()).items():
        assert field == "version" or value == getattr(theirs.get_modelmeta(), field)


def test_outputs_by_name_and_an_overridden_initializer():
    scaled, x = session(SCALED), floats(3, 2)
    z, y, again = scaled.run(["z", "y", "z"], {"x": x})
    assert_close(y, x * [2, 3])
    assert_close(z, x * [4, 6])
    assert not np.shares_memory(z, again)
    assert_close(scaled.run(["y"], {"x": x, "scale": np.float32([1, -1])})[0], x * [1, -1])
    assert_close(scaled.run(["y"], {"x": x.tolist()})[0], x * [2, 3])


@pytest.mark.parametrize(
    "view",
    [np.asfortranarray, lambda x: x[::-1], lambda x: x[1:], lambda x: x[:0], lambda x: x.astype(">f4")],
)
def test_a_feed_may_lie_in_any_way(view):
    x = view(floats(5, 2))
    assert_close(session(SCALED).run(["y"], {"x": x})[0], x * [2, 3])


def test_device_arrays_stay_on_their_device():
    x = on_device(floats(2, 4)).T
    (y,) = session(SCALED).run(["y"], {"x": x})
    assert type(y) is type(x)
    assert_close(y, dpa.asnumpy(x) * [2, 3])


def test_results_are_the_callers_own():
    passing = session("g (float[2] x) => (float[2] y, float[2] c) <float[2] c = {1, 2}> { y = Identity(x) }")
    x = np.zeros(2, "float32")
    for result in passing.run(None, {"x": x}):
        result += 5
    assert [y.tolist() for y in passing.run(None, {"x": x})] == [[0, 0], [1, 2]]


def test_onnx_runtimes_options_are_taken(monkeypatch):
    options, seen, run = onnxruntime.SessionOptions(), [], stages.Stage.run
    options.intra_op_num_threads = 1
    monkeypatch.setattr(stages.Stage, "run", lambda *given: seen.append(threads.allowed()) or run(*given))
    scaled = session(SCALED, options, [("CUDAExecutionProvider", {"device_id": 0}), "CPUExecutionProvider"])
    assert_close(scaled.run(["y"], {"x": floats(3, 2)})[0], floats(3, 2) * [2, 3])
    assert seen == [1]


@pytest.mark.parametrize(
    ("names", "feed", "error", "words"),
    [
        (None, {"X": floats(3, 2)}, ValueError, "no input 'X'"),
        (None, {}, ValueError, "lacks ['x']"),
        (None, {"x": np.zeros((3, 2))}, TypeError, "must be float32, not float64"),
        (None, {"x": floats(3, 4)}, ValueError, "shape ['n', 2], not [3, 4]"),
        (None, {"x": floats(2)}, ValueError, "shape ['n', 2], not [2]"),
        (None, {"x": None}, TypeError, "must be an array"),
        (None, {"x": np.ma.masked_less(floats(3, 2), 0)}, TypeError, "masked"),
        (None, [floats(3, 2)], TypeError, "must map names"),
        (["w"], {"x": floats(3, 2)}, ValueError, "no output 'w'"),
        ("y", {"x": floats(3, 2)}, TypeError, "list of names"),
    ],
)
def test_a_bad_call(names, feed, error, words):
    with pytest.raises(error, match=re.escape(words)):
        session(SCALED).run(names, feed)


def test_feeds_that_do_not_fit_each_other_name_the_node():
    adding, x = session("g (float[n] a, float[n] b) => (float[n] y) { [sum] y = Add(a, b) }"), floats(3)
    assert_close(adding.run(None, {"a": x, "b": x})[0], 2 * x)
    with pytest.raises(ValueError, match=r"Add node 'sum' on float32\[3\], float32\[4\]"):
        adding.run(None, {"a": x, "b": floats(4)})
    assert_close(adding.run(None, {"a": x, "b": floats(1)})[0], x + floats(1))


def test_an_index_out_of_range_leaves_the_session_usable():
    table = session("g (int64[n] at) => (float[n] y) <float[3] t = {10, 20, 30}> { y = Gather(t, at) }")
    with pytest.raises(IndexError):
        table.run(None, {"at": np.array([0, 3])})
    assert table.run(None, {"at": np.array([-1, 0])})[0].tolist() == [30, 10]


def _nested(depth):
    model = parsed("g (bool c) => (bool y) { y = Identity(c) }")
    graph = model.graph
    for _ in range(depth):
        graph = graph.node.add(op_type="If").attribute.add(name="then_branch", type=5).g
    return model


def _with_tensor(**fields):
    model = parsed("g () => (float[n] y) { y = Identity(t) }")
    model.graph.initializer.add(name="t", data_type=TensorProto.FLOAT, **fields)
    return model


def _damaged(old, new):
    return onnx.load_from_string(parsed(SCALED).SerializeToString().replace(old, new))


def _doubling_functions(count):
    texts = [f"f{i} (x) => (y) {{ t = own.f{i + 1}(x) y = own.f{i + 1}(t) }}" for i in range(count)]
    return "g (float x) => (float y) { y = own.f0(x) }" + "".join(f'<domain: "own"> {text}' for text in texts)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ("g (float x) => (float y) { t = Add(x, y) y = Relu(t) }", "cycle"),
        ("g (float x) => (float y) { y = Add(x, y) }", "cycle"),
        ("g (float x) => (float y) { y = Add(x, t) }", "'t', which nothing defines"),
        ("g (float x) => (float y) { y = Relu(x) y = Neg(x) }", "'y' twice"),
        ("g (bool x) => (float y) { y = If(x) }", "lacks the attributes"),
        ("g (float x) => (float y) { y = Add(x) }", "cannot have 1 inputs"),
        ("g (float x) => (float y) { t = Foo(x) y = own.Bar(t) }", r"Foo \(opset 17\), own.Bar \(opset 1\)"),
        (
            'g (float x) => (float y) { y = own.f(x) } <domain: "own"> f (x) => (y) { y = own.f(x) }',
            "recursive",
        ),
        (_doubling_functions(40), "expand to more than"),
        (parsed("g (float x) => (float y) { y = Relu(x) }", 999), "opset 999"),
        (parsed("g (float[2,2] x, float[2] b) => (y) { y = Add<broadcast=1, axis=0>(x, b) }", 6), "opset 6"),
        (_damaged(b"Mul", b"M\xffl"), "damaged name"),
        (_nested(60), "deeply nested"),
        (_with_tensor(dims=[1 << 40, 1 << 20]), "no memory of this machine"),
        (_with_tensor(dims=[3], raw_data=bytes(8)), "cannot read tensor 't'"),
    ],
    ids=lambda x: x if isinstance(x, str) and len(x) < 30 else "",
)
def test_a_bad_model(model, words):
    with pytest.raises(ValueError, match=words):
        session(model)


@pytest.mark.parametrize(
    ("node", "words"),
    [("Add(k, x)", "mixes int64 and float32"), ("Max(x, x, k)", "mixes"), ("Cast<to=99>(x)", "no type")],
)
def test_a_node_with_wrong_types(node, words):
    with pytest.raises(ValueError, match=words):
        session(f"g (float x) => (y) <int64 k = {{1}}> {{ y = {node} }}").run(None, {"x": np.float32(0.5)})


def test_a_file_that_is_cut_anywhere():
    data = parsed(SCALED).SerializeToString()
    for length in range(data.index(b"own") - 2):  # an unused opset comes last
        if data[length : length + 1] != b"B":  # as its field starts
            with pytest.raises(ValueError, match="truncated"):
                InferenceSession(data[:length])


@pytest.mark.parametrize("last", ["y = Identity(t)", "y = Add(t, x)", "u = Add(t, x) y = Hardmax(u)"])
def test_a_result_larger_than_the_machine(last):
    start = "g (float x) => (float[a, b] y) <int64[2] s = {100000000, 10000000}> { t = ConstantOfShape(s)"
    with pytest.raises(MemoryError):
        session(f"{start} {last} }}").run(None, {"x": np.float32(1)})


def test_external_weights(tmp_path, monkeypatch):
    def save(folder, location):
        entries = [onnx.StringStringEntryProto(key="location", value=location)]
        model = _with_tensor(dims=[3], data_location=TensorProto.EXTERNAL, external_data=entries)
        (path := tmp_path / folder / "model.onnx").parent.mkdir(exist_ok=True)
        path.write_bytes(model.SerializeToString())
        return path

    monkeypatch.chdir(tmp_path)
    path, data = save("a", "weights"), np.float32([1, 2, 3]).tobytes()
    (tmp_path / "a/weights").write_bytes(data)
    (tmp_path / "hub").mkdir()
    for name in ("model.onnx", "weights"):
        (tmp_path / "hub" / name).symlink_to(tmp_path / "a" / name)
    (tmp_path / "latest.onnx").symlink_to(path)
    for source in (path, "a/model.onnx", "hub/model.onnx", "latest.onnx"):
        assert InferenceSession(source).run(None, {})[0].tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="by its path"):
        InferenceSession(path.read_bytes())
    (save("b", "link").parent / "link").symlink_to(tmp_path / "a/weights")
    for location in ("link", "../a/weights", str(tmp_path / "a/weights")):
        with pytest.raises(ValueError, match="outside the model's folder"):
            InferenceSession(save("b", location))
    with pytest.raises(ValueError, match="'weights', is missing"):
        InferenceSession(save("b", "weights"))
    (tmp_path / "a/weights").write_bytes(data[:-4])
    with pytest.raises(ValueError, match="cannot read tensor 't'"):
        InferenceSession(path)


def test_nodes_in_any_order_and_a_models_own_functions():
    text = """g (float[n] x) => (float[n] y) {
        y = own.affine<factor: float = 3.0>(t, x)
        t = own.affine(x, x)
    }
    <domain: "own", opset_import: ["": 17]> affine <factor: float = 2.0> (x, t) => (y) {
        c = Constant<value_float: float = @factor>()
        product = Mul(x, c)
        y = Add(product, t)
    }"""
    assert_close(session(text).run(None, {"x": floats(3)})[0], 10 * floats(3))


def test_new_sizes_are_not_translated_again(translations):
    text = """g (float[b, n, 4] x) => (float[b, m] y, int64[k] sizes, int64 half)
        <int64[1] zero = {0}, int64[1] rest = {-1}, int64 one = {1}, float ratio = {0.7}> {
        shape = Shape(x)
        batch = Gather(shape, zero)
        target = Concat<axis=0>(batch, rest)
        flat = Reshape(x, target)
        y = Add(flat, flat)
        length = Gather(shape, one)
        real = Cast<to=1>(length)
        part = Mul(real, ratio)
        whole = Floor(part)
        half = Cast<to=7>(whole)
        less = Sub(one, shape)
        count = ReduceProd<axes=[0]>(shape)
        fewer = Mul(less, count)
        sizes = Div(fewer, length)
    }"""
    agree(text, [{"x": floats(b, n, 4)} for b, n in [(3, 3), (2, 10), (5, 30), (4, 7), (2, 10)]])
    assert len(translations) == 1


@pytest.mark.parametrize("target", ["s = Constant<value_ints=[0, -1]>()", "s = Identity(given)"])
def test_zero_in_a_reshape_keeps_that_size(target):
    text = f"g (float[n, 2, 3] x, int64[2] given) => (float[n, 6] y) {{ {target} y = Reshape(x, s) }}"
    agree(text, [{"x": floats(n, 2, 3), "given": np.array([0, -1])} for n in (4, 5, 1)])


def test_an_unrolled_layer_keeps_its_lengths(translations):
    layer = session("""g (float[n, 1, 1] x) => (h) <float[1, 1, 1] w = {0.5}> {
        all, h = RNN<hidden_size = 1>(x, w, w)
    }""")
    for n in [*range(1, 20)] * 2:
        layer.run(None, {"x": floats(n, 1, 1)})
    assert len(translations) == 19


def test_sizes_that_depend_on_the_data(translations):
    text = """g (int64[n] x) => (int64[m] steps, int64[1, k] at, int64[1] count)
        <int64 zero = {0}, int64 one = {1}> {
        twice = Add(x, x)
        limit = Gather(twice, zero)
        steps = Range(zero, limit, one)
        found = NonZero(twice)
        at = Add(found, found)
        count = Shape<start=1>(at)
    }"""
    feeds = [{"x": np.array(x)} for x in ([3, 0, 1], [7, 1, 0, 0, 2], [2, 5, 5, 5], [0, 0], [1], [3, 0, 1])]
    ours = agree(text, feeds[:3])
    assert len(translations) == 2
    assert dpa.explain(ours, feeds[0]).left == [("NonZero", "its size depends on the data")]
    agree(text, feeds[3:])


@pytest.mark.parametrize("source", ["n = Size(x)", "twice = Add(k, k) n = Identity(twice)"])
def test_if(source):
    text = f"""g (float[m] x, int64 k) => (float[m] y) <int64 three = {{3}}> {{
        {source}
        is_long = Greater(n, three)
        y = If(is_long) <
            then_branch = a () => (float[m] t) {{ t = Add(x, x) }},
            else_branch = b () => (float[m] t) {{ t = Mul(x, x) }}
        >
    }}"""
    agree(text, [{"x": floats(n), "k": np.array(n - 1)} for n in (2, 5, 2, 6, 3)])


def test_a_branch_inside_a_loop_reads_the_outermost_graph():
    text = """g (int64 trips, float[2] x) => (float[2] y) <bool yes = {1}, int64 two = {2}> {
        twice = Add(x, x)
        y = Loop(trips, yes, x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] next) {
            d = Identity(c)
            is_early = Greater(two, i)
            next = If(is_early) <
                then_branch = a () => (float[2] t) { t = Add(s, twice) },
                else_branch = e () => (float[2] t) { t = Mul(s, x) }
            >
        }>
    }"""
    agree(text, [{"trips": np.array(4), "x": floats(2)}])


LOOP = """g (int64 trips, bool goes, float[2] x, float[2] step) => (float[2] last, float[k, 2] all)
    <float[2] step = {1, 1}> {
    last, all = Loop(trips, goes, x) <body = b (int64 i, bool c, float[2] s)
        => (bool more, float[2] next, float[2] seen) {
        four = Constant<value_int=4>()
        more = Greater(four, i)
        next = Add(s, step)
        seen = Identity(s)
    }>
}"""


def test_a_loop_ends_by_its_count_or_its_condition():
    feeds = [{"trips": np.array(n), "goes": np.array(True), "x": floats(2)} for n in (3, 9, 1)]
    agree(LOOP, [*feeds, feeds[0] | {"step": floats(2)}])


@pytest.mark.parametrize("declared", ["float[2] seen", "float[q] seen"])
@pytest.mark.parametrize(("trips", "goes"), [(0, True), (3, False)])
def test_a_loop_that_runs_no_step(declared, trips, goes):
    feed = {"trips": np.array(trips), "goes": np.array(goes), "x": np.float32([1, 2])}
    last, stack = session(LOOP.replace("float[2] seen", declared)).run(None, feed)
    assert (last.tolist(), stack.shape, stack.dtype) == ([1, 2], (0, 2), "float32")


def test_a_loop_whose_state_grows_and_a_sequence(translations):
    text = """g (int64 trips, float[n] x) => (float[m] grown, float[k] joined) <bool yes = {1}> {
        none = SequenceEmpty()
        grown, parts = Loop(trips, yes, x, none) <
            body = b (int64 i, bool c, float[p] s, seq(float[q]) before)
                => (bool d, float[r] next, seq(float[t]) after) {
                d = Identity(c)
                next = Concat<axis=0>(s, x)
                after = SequenceInsert(before, s)
            }>
        joined = ConcatFromSequence<axis=0>(parts)
    }"""
    agree(text, [{"trips": np.array(20), "x": floats(3)}])
    assert len(translations) < 8


def test_scan_along_other_axes_and_backwards():
    text = """g (float[2] start, float[2, n] x) => (float[2] total, float[2, n] sums) {
        total, sums = Scan(start, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[1],
            scan_output_axes=[-1], scan_output_directions=[1],
            body = b (float[2] s, float[2] item) => (float[2] next, float[2] seen) {
                next = Add(s, item)
                seen = Identity(next)
            }>
    }"""
    agree(text, [{"start": floats(2), "x": floats(2, n)} for n in (5, 1)])


def test_explain_lists_what_the_reference_runs():
    text = "g (float[n, 2, 2] x) => (float[n] y) { t = Add(x, x) d = Det(t) y = Add(d, d) }"
    feeds = [{"x": np.float32([[[1, 2], [3, 5]]] * n)} for n in (3, 4)]
    found = dpa.explain(agree(text, feeds), feeds[0])
    assert ([step.operation for step in found.left], len(found.launches)) == (["Det"], 2)


def _classifier(options):
    model = parsed(f"""g (float[n, 2] x) => (string[n] label, int64[n] k, seq(map(string, float)) odds) {{
        label, scores = ai.onnx.ml.SVMClassifier<classlabels_strings = ["no", "yes"], kernel_type = "LINEAR",
            support_vectors = [1., 0., 0., 1.], vectors_per_class = [1, 1], coefficients = [1., -1.],
            rho = [0.], kernel_params = [1., 0., 1.] {options}>(x)
        k = ai.onnx.ml.CategoryMapper<cats_strings = ["yes"], cats_int64s = [7]>(label)
        odds = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(scores)
    }}""")
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    return model


def test_a_classifier_as_scikit_learn_exports_it():
    model, feed = _classifier(""), {"x": np.float32([[2, 1], [0, 3]])}
    ours, theirs = session(model), onnxruntime.InferenceSession(model.SerializeToString())
    (labels, numbers, odds), expected = ours.run(None, feed), theirs.run(None, feed)
    np.testing.assert_array_equal(labels, np.array(["no", "yes"], object), strict=True)
    assert numbers.tolist() == [-1, 7]
    assert odds == expected[2]
    assert ours.get_outputs()[2].type == theirs.get_outputs()[2].type
    with pytest.raises(ValueError, match="over two classes"):  # for which the reference is wrong
        session(_classifier(", prob_a = [1., 1., 1.], prob_b = [0., 0., 0.]")).run(None, feed)


def test_the_reference_works_out_a_constant_only_once():
    text = """g (float[n] x) => (float[n] y) <float[2, 2] m = {1, 2, 3, 5}> { d = Det(m) y = Mul(x, d) }"""
    assert not dpa.explain(agree(text, [{"x": floats(3)}]), {"x": floats(3)}).left


def test_noise_is_new_in_each_run_and_follows_its_seed():
    text = """g (float[n] x) => (float[n] y, float[n] z) {
        a = RandomNormalLike<mean=3.0, scale=2.0, seed=1.0>(x)
        y = Add(a, x)
        z = RandomUniformLike<low=-1.0>(x)
    }"""
    noisy, feed = session(text), {"x": np.zeros(10_000, "float32")}
    (y, z), (later, _) = noisy.run(None, feed), noisy.run(None, feed)
    np.testing.assert_allclose([y.mean(), y.std(), z.min(), z.max()], [3, 2, -1, 1], atol=0.1)
    assert abs(np.corrcoef(y, later)[0, 1]) < 0.1
    np.testing.assert_array_equal(session(text).run(None, feed)[0], y)


@pytest.mark.parametrize("cores", [0, 1])
def test_threads_share_a_session(cores, monkeypatch):
    monkeypatch.setattr(stages, "PROGRAM_LIMIT", 4)
    text = "g (int64[n] x) => (int64[1, k] at) { t = Add(x, x) found = NonZero(t) at = Add(found, found) }"
    shared = session(text, SimpleNamespace(intra_op_num_threads=cores))

    def check(seed):
        x = np.random.default_rng(seed).integers(0, 2, seed % 23)
        np.testing.assert_array_equal(shared.run(None, {"x": x})[0], 2 * np.array(np.nonzero(x)))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(200)))


def test_a_dropped_session_frees_its_weights():
    scaled = session(SCALED)
    scaled.run(None, {"x": floats(3, 2)})
    weight = weakref.ref(scaled._model.constants["scale"])
    del scaled
    gc.collect()
    assert weight() is None


def test_bench(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("dparrays.onnx.bench._SECONDS", 0)
    onnx.save(parsed(SCALED), path := str(tmp_path / "model.onnx"))
    assert cli.main(["bench", path, "--shape", "x=5,2"]) == 0
    assert re.search(
        r"(?s)x: float32\[5, 2\].*dparrays.*ONNX Runtime.*z: largest difference 0.0e", capsys.readouterr().out
    )
    for arguments in ([path, "--shape", "w=1"], [path, "--shape", "x=5,3"], [path + "s"]):
        assert cli.main(["bench", *arguments]) == 1
        assert capsys.readouterr().err.startswith("dparrays: ")


def test_it_imports_no_other_engine():
    heavy = {"torch", "onnxruntime", "onnx.reference", "numba"}
    code = f"import sys, dparrays.onnx; print({heavy} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
