"""Each pass alone, by the graph that it leaves. Nothing is compiled: other tests check the values."""

import itertools

import numpy as np
import pytest

import dparrays as dpa
from dparrays import backends
from dparrays.graph.arena import find_lodgers, plan_arena, plan_tight_arena
from dparrays.graph.builder import Graph
from dparrays.graph.lowering import lower
from dparrays.graph.nodes import Assembly, Elementwise, Foreign, Operation, View
from dparrays.graph.passes import (
    choose_order,
    expand_padding,
    fold_padding,
    fold_scales,
    fold_upsampling,
    fuse_elementwise,
    fuse_epilogues,
    gather_foreign,
    hoist_over_views,
    join_leaves,
    optimize,
    recover_from_activations,
    simplify,
)
from dparrays.graph.passes.concatenation import place_parts
from dparrays.graph.views import Reshape, Slice
from dparrays.layout import Tensor, dense_strides
from dparrays.ops.convolution import CONV, CONV_TRANSPOSE
from dparrays.ops.resize import RESIZE
from dparrays.scalars.formulas import describe
from tests.backends.imagined import HOPPER


class Sketch(Graph):
    def __init__(self):
        super().__init__(backends.default_place().info)
        self.frozen = []
        self.x = self.array(2, 16, 8, 8)

    def array(self, *shape, constant=False):
        self.frozen.append(dpa.freeze(np.ones(shape, "float32")))
        return self.input("float32", shape, dense_strides(shape), self.frozen[-1]._name if constant else None)

    def conv(self, x, constant=True, **options):
        return self.call(
            CONV, x=x, weight=self.array(16, 16, 3, 3, constant=constant), **{"padding": 1} | options
        )

    def after(self, rewrite, *outputs):
        """The nodes that each run would launch."""
        for value in outputs:
            self.output(value)
        rewrite(self)
        return [node for node in self.nodes if not isinstance(node, View) and not node.is_constant]


@pytest.fixture
def g():
    return Sketch()


def test_idle_and_repeated_steps_go(g):
    a, b, c = (g.map("leaky_relu", g.map("truediv", g.x, 1.0), slope) for slope in (0.0, 0.0, -0.0))
    assert len(g.after(simplify, a, b, c)) == 2
    assert g.outputs[0] is g.outputs[1] is not g.outputs[2]


@pytest.mark.parametrize(("constant", "left"), [(True, 1), (False, 2)])
def test_a_channels_scale_goes_into_the_weight_if_that_is_constant(g, constant, left):
    y = g.map("mul", g.conv(g.x, constant), g.array(16, 1, 1, constant=True))
    assert len(g.after(fold_scales, y)) == left


def test_a_shift_goes_into_the_bias_unless_it_varies_in_a_channel_or_the_sum_is_needed(g):
    shift, shared = g.array(16, 1, 1), g.conv(g.x)
    outputs = (
        g.map("add", shift, g.conv(g.x)),
        g.map("add", g.conv(g.x), g.array(8)),
        g.map("add", shared, shift),
    )
    nodes = g.after(fold_scales, *outputs, shared)
    assert [isinstance(y.node, Operation) for y in g.outputs[:3]] == [True, False, False]
    assert sum("bias" in node.names for node in nodes if isinstance(node, Operation)) == 1


@pytest.mark.parametrize(
    ("border", "fill", "own", "padding"),
    [
        ("constant", 0, 1, [[2, 3], [1, 2]]),
        ("reflect", 0, 0, [[1, 2], [0, 1]]),
        ("reflect", 0, 1, 1),
        ("constant", 5, 0, 0),
    ],
)
def test_padding_goes_into_a_convolution_if_it_means_the_same_there(g, border, fill, own, padding):
    y = g.conv(g.pad(g.x, [(0, 0), (0, 0), (1, 2), (0, 1)], border, fill), padding=own)
    assert g.after(fold_padding, y)[-1].options["padding"] == padding


def test_cropping_goes_into_a_transposed_convolution(g):
    y = g.call(CONV_TRANSPOSE, x=g.x, weight=g.full((16, 16, 3, 3), 1.0, "float32"), padding=1)
    crop = Slice((range(2), range(16), range(2, 8), range(5)))
    options = g.after(fold_padding, g.view(y, crop))[-1].options
    assert (options["padding"], options["output_size"]) == ([(3, 1), (1, 1)], [6, 5])


def test_other_padding_becomes_concatenations(g):
    nodes = g.after(expand_padding, g.pad(g.x, [(0, 0), (0, 0), (1, 2), (0, 1)], "edge"))
    assert [(type(node), len(node.inputs)) for node in nodes] == [(Assembly, 3), (Assembly, 2)]


@pytest.mark.parametrize(("mode", "names"), [("nearest", ["conv_transpose"]), ("linear", ["resize", "conv"])])
def test_nearest_upsampling_makes_a_convolution_a_transposed_one(g, mode, names):
    y = g.conv(g.call(RESIZE, x=g.x, scale=2, mode=mode))
    assert [node.name for node in g.after(fold_upsampling, y)] == names
    assert g.outputs[0].shape == (2, 16, 16, 16)


def test_a_step_moves_in_front_of_views(g):
    y = g.map("relu", g.reshape(g.permute(g.conv(g.x), [0, 2, 3, 1]), [2, 64, 16]))
    conv, relu = g.after(hoist_over_views, y)
    assert relu.inputs == conv.outputs
    assert g.outputs[0].shape == (2, 64, 16)


def test_a_sum_moves_though_its_other_term_has_yet_to_get_its_order(g):
    rows = g.map("relu", g.array(128, 16))
    y = g.map("add", g.permute(g.reshape(rows, (2, 8, 8, 16)), (0, 3, 1, 2)), g.conv(g.x))
    assert g.after(hoist_over_views, y)[-1].inputs[0] is rows


def test_an_epilogue_takes_steps_until_they_need_a_second_operand(g):
    y = g.map("mul", g.map("relu", g.map("add", g.x, g.conv(g.x))), g.array(2, 16, 8, 8))
    conv, rest = g.after(fuse_epilogues, y)
    assert (describe(conv.epilogue), conv.operands["residual"], describe(rest.formula)) == (
        "add, relu",
        g.x,
        "mul",
    )


@pytest.mark.parametrize(("is_shifted", "steps"), [(False, ["mul, relu"]), (True, ["", "mul, add, relu"])])
def test_an_epilogue_takes_a_broadcast_only_if_no_step_is_left(g, is_shifted, steps):
    y = g.map("mul", g.conv(g.x), g.array(2, 16, 1, 1))
    y = g.map("add", y, g.array(2, 16, 1, 1)) if is_shifted else y
    nodes = [node for node in g.after(optimize, g.map("relu", y)) if not isinstance(node, View)]
    formulas = [node.epilogue if isinstance(node, Operation) else node.formula for node in nodes]
    assert [describe(formula) if formula else "" for formula in formulas[-len(steps) :]] == steps


def test_an_epilogue_works_out_a_mask_for_itself(g):
    (conv,) = g.after(fuse_epilogues, g.map("select", g.map("le", g.x, 0.0), 0.0, g.conv(g.x)))
    assert (describe(conv.epilogue), conv.operands["residual"]) == ("le, select", g.x)


@pytest.mark.parametrize(("slope", "returned", "reads"), [(0.1, False, 1), (0.1, True, 2), (0.0, False, 2)])
def test_a_residual_is_recovered_from_its_activation_if_nothing_is_lost(g, slope, returned, reads):
    y = g.conv(g.x)
    total = g.map("add", g.conv(g.map("leaky_relu", y, slope)), y)
    nodes = g.after(recover_from_activations, total, *[y] * returned)
    assert sum(y in node.inputs for node in nodes) == reads


def test_only_pure_foreign_calls_that_need_no_launch_move_to_the_front(g):
    y = g.conv(g.x)
    for name, x, is_pure in [("reader", y, True), ("random", g.x, False), ("counter", g.x, True)]:
        g.add(Foreign([x], list, [x.strides], [x.layout], name, "", is_pure))
    assert [node.name for node in g.after(gather_foreign)] == ["counter", "conv", "reader", "random"]


def test_a_value_that_is_needed_elsewhere_gets_no_epilogue(g):
    y = g.conv(g.x)
    assert not g.after(fuse_epilogues, g.map("relu", y), y)[0].epilogue


def test_chains_join_and_store_what_others_read(g):
    a = g.map("exp", g.x)
    (node,) = g.after(fuse_elementwise, g.map("add", g.map("sin", a), a), a)
    assert (describe(node.formula), len(node.outputs)) == ("exp, sin, add", 2)


def test_a_chain_does_not_join_across_a_reader(g):
    a = g.map("exp", g.x)
    assert len(g.after(fuse_elementwise, g.map("add", g.conv(a), a))) == 3


def test_a_network_is_transposed_once_on_its_way_in(g):
    nodes = g.after(choose_order, g.map("add", g.x, g.conv(g.conv(g.x), residual=g.x)))
    assert [describe(node.formula) for node in nodes if isinstance(node, Elementwise)] == ["copy", "add"]
    assert all(y.strides[1] == 1 for node in nodes for y in node.outputs)


def test_computed_parts_are_written_in_their_concatenation(g):
    part = g.conv(g.x)
    g.output(g.concatenate([g.x, part], 1))
    ((value, (_, region)),) = place_parts(g).items()
    assert (value, region.ranges[1]) == (part, range(16, 32))


def test_a_growing_concatenation_is_copied_nowhere(g):
    parts = [g.map("exp", g.x)]
    for _ in range(3):
        parts.append(g.map("sin", g.cut(g.concatenate(parts, 1), 1, slice(-16, None))))
    g.output(g.concatenate(parts, 1))
    assert [step.title.split()[0] for step in lower(g).steps] == ["element-wise"] * 4


@pytest.mark.parametrize("plan", [plan_arena, plan_tight_arena])
def test_buffers_share_the_arena_only_if_they_are_never_alive_together(plan):
    rng = np.random.default_rng(0)
    lives = {str(i): (start := int(rng.integers(50)), start + int(rng.integers(6))) for i in range(80)}
    sizes = {name: int(rng.integers(1, 5000)) for name in lives}
    arena = plan([{n for n, life in lives.items() if at in life} for at in range(56)], sizes)
    offsets, total = {name: at for name, (_, at) in arena.homes.items()}, *arena.sizes.values()
    assert max(offsets[n] + sizes[n] for n in lives) <= total < sum(sizes.values()) / 3
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + sizes[a] <= offsets[b] or offsets[b] + sizes[b] <= offsets[a]


def test_a_tight_arena_leaves_no_gap_that_is_just_too_small():
    steps, sizes = ["a", "ab", "bc"], {"a": 4096, "b": 4096, "c": 8192}
    assert [plan(steps, sizes).sizes for plan in (plan_arena, plan_tight_arena)] == [{0: 16384}, {0: 12288}]


def test_a_buffer_lodges_only_where_it_fits_and_is_gone_in_time():
    steps, sizes = ["a", "abc", "abX", "aY", "Z", "W"], {"a": 8, "b": 4, "c": 2}
    assert find_lodgers(steps, sizes, {"X": 8, "Y": 8, "Z": 4, "W": 8}) == {"c": "X", "b": "Y", "a": "W"}


def test_a_reshape_is_a_view_exactly_when_numpys_is():
    base = np.arange(96, dtype="int8").reshape(2, 4, 1, 12)
    cuts = [base, base[:, ::2], base[..., :6], base[::-1], np.broadcast_to(base[:, :1], base.shape)]
    for cut, axes in itertools.product(cuts, itertools.permutations(range(4))):
        x = cut.transpose(axes)
        for shape in [(-1,), (2, -1), (4, 1, -1), (-1, 3, 2), (6, 2, -1)]:
            y = x.reshape(shape)
            view = Reshape(y.shape).of(Tensor("", "int8", x.shape, x.strides))
            assert bool(view) == np.shares_memory(x, y)
            assert not view or np.array_equal(np.lib.stride_tricks.as_strided(x, y.shape, view.strides), y)


def test_explain_names_each_launch_and_what_it_took_in():
    weight, x = dpa.freeze(np.ones((16, 16, 3, 3), "float32")), np.ones((1, 8, 8, 16), "float32")
    function = dpa.jit(
        lambda x: np.tanh(dpa.conv(x, weight, padding=1, precision="direct", layout="nhwc") + x)
    )
    explanation = dpa.explain(function, x)
    assert explanation.launches[-1].fused == ("add, tanh",)
    assert f"conv float32[1, 8, 8, 16]  {explanation.launches[-1].kernel}" in str(explanation)


def test_on_a_gpu_small_formulas_that_only_make_outputs_share_a_launch():
    graph = Graph(HOPPER)
    a, b, c = (graph.input("float32", (16,), (1,)) for _ in range(3))
    read = graph.map("add", c, 1.0)
    for y in graph.map("add", a, 1.0), read, graph.map("mul", b, 2.0), graph.reshape(read, (4, 4)):
        graph.output(y)
    join_leaves(graph)
    assert [len(node.outputs) for node in graph.nodes] == [1, 1, 2]
    assert (graph.nodes[-1].inputs, graph.nodes[-1].outputs) == ([a, b], graph.outputs[::2])
