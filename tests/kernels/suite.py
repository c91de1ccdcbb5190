"""The one suite that every implementation of every op inherits.

Pallas kernels run on their own chip when it is attached, and in the interpreter otherwise.
Most cases share one shape, so that they share one compiled program.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from hybrid_jax.checks import accuracy, oracles
from hybrid_jax.checks.accuracy import relative_error
from pallas_kernels import devices

LENGTH = 150


def pullback_by_name(function, arrays, cotangents):
    (o, state), pullback = jax.vjp(function, arrays)
    return {"o": o, "state": state} | {f"d_{n}": x for n, x in pullback(cotangents)[0].items()}


@functools.partial(jax.jit, static_argnames=("op", "options"))
def both_passes(op, arrays, cotangents, segment_ids, options):
    op = functools.partial(op, segment_ids=segment_ids, **dict(options))
    return pullback_by_name(lambda arrays: op(**arrays), arrays, cotangents)


@functools.cache
def bind(op, implementation):
    interpret = devices.get_native_kernel(devices.get_target()) != implementation
    return functools.partial(getattr(pk, op), implementation=implementation, interpret=interpret)


class Suite:
    """A subclass for each op sets `shared_case` and `set_gate`, and one of that the rest.

    `thorough` names the tests of a subclass that only `make test-all` runs. Each of them compiles
    or interprets a program of its own.
    """

    shared_case = None
    other_shapes = ()  # Five changes to `shared_case`, of which the first is the smallest.
    implementation = None
    dtype = "float32"
    thorough = ()

    def set_gate(self, arrays, where, gate):
        """Makes the log of the decay `gate` at the tokens `[where]`."""
        arrays["g"][where] = gate

    @property
    def case(self):
        return dataclasses.replace(self.shared_case, dtype=self.dtype)

    @property
    def op(self):
        return bind(self.case.op, self.implementation)

    @property
    def per_token(self):
        return [name for name in self.case.arguments if "T" in self.case.letters(name)]

    @pytest.fixture(autouse=True)
    def _no_races(self, capfd):
        yield
        assert "RACE DETECTED" not in capfd.readouterr().out

    def draw(self, **changes):
        case = dataclasses.replace(self.case, **changes)
        return {name: case.draw(name) for name in (*case.arguments, "initial_state")}

    def prepare(self, arrays):
        case, rng = self.case, np.random.default_rng(2)
        sizes = {
            letter: size
            for name, x in arrays.items()
            for letter, size in zip(case.letters(name), x.shape, strict=True)
        }
        cotangents = {n: rng.normal(size=[sizes[x] for x in case.axes[n]]) for n in ("o", "state")}
        arrays, cotangents = (
            {name: jnp.asarray(x.astype(jnp.dtype(case.dtype_of(name)))) for name, x in xs.items()}
            for xs in (arrays, cotangents)
        )
        return arrays, tuple(cotangents.values())

    def assert_close(self, actual, expected, state_tracking=False):
        errors = {name: relative_error(actual[name], expected[name]) for name in actual}
        limits = {name: accuracy.limit(name, self.dtype, state_tracking) for name in errors}
        assert all(errors[name] <= limits[name] for name in errors), errors

    def oracle(self, arrays, cotangents, **options):
        return oracles.recurrence(self.case.op, arrays, cotangents, **self.case.options | options)

    def run(self, arrays, segment_ids=None, **options):
        arrays, cotangents = self.prepare(arrays)
        if segment_ids is None:
            segment_ids = np.zeros(cotangents[0].shape[:2], np.int32)
        options = tuple((self.case.options | options).items())
        return both_passes(self.op, arrays, cotangents, segment_ids, options)

    def check(self, arrays, segment_ids=None, **options):
        actual = self.run(arrays, segment_ids, **options)
        expected = self.oracle(*self.prepare(arrays), segment_ids=segment_ids, **options)
        self.assert_close(actual, expected)
        return actual

    def test_values_and_every_gradient(self):
        results = self.check(self.draw())
        assert all(x.dtype == self.case.dtype_of(name) for name, x in results.items())

    @pytest.mark.parametrize("index", range(5))
    def test_other_shapes(self, index):
        self.check(self.draw(**self.other_shapes[index]))

    def test_defaults_are_no_state_and_no_segments(self):
        arrays = self.draw()
        arrays["initial_state"][:] = 0
        arrays, (d_o, d_state) = self.prepare(arrays)

        @jax.jit
        def run(given):
            # As in training, the final state gets no gradient.
            op = functools.partial(self.op, **self.case.options)
            o, pullback, state = jax.vjp(lambda given: op(**given), given, has_aux=True)
            return {"o": o, "state": state} | {f"d_{n}": x for n, x in pullback(d_o)[0].items()}

        actual = run({name: arrays[name] for name in self.case.arguments})
        self.assert_close(actual, self.oracle(arrays, (d_o, np.zeros_like(d_state))))

    @pytest.mark.parametrize("gate", [0.0, -28.0])
    def test_constant_gate(self, gate):
        arrays = self.draw()
        self.set_gate(arrays, np.s_[:], gate)
        self.check(arrays)

    @pytest.mark.parametrize("gate", [-1e4, -np.inf])
    def test_huge_gates_in_mid_chunk(self, gate):
        arrays = self.draw()
        self.set_gate(arrays, np.s_[0, 37], gate)
        self.set_gate(arrays, np.s_[1, 66:105], gate)
        self.check(arrays)

    def test_state_past_the_range_of_float16(self):
        arrays = self.draw()
        arrays["initial_state"][:, 0, ..., 3] = 65536
        self.check(arrays)

    def test_packed_documents_equal_each_alone(self):
        arrays = self.draw()
        arrays["initial_state"][:] = 0
        # One-token documents, boundaries on chunk edges, and an id that comes back.
        ids = np.stack(
            [np.repeat([0, 1, 0, 7], [64, 1, 63, 22]), np.repeat([3, 2, 1, 0], [1, 15, 133, 1])]
        ).astype(np.int32)
        packed = self.check(arrays, ids)
        inside = np.zeros_like(ids, bool)
        inside[0, 65:128] = inside[1, 16:149] = True
        alone = self.run(arrays, np.where(inside, ids, -1))
        self.assert_close(*({"o": np.asarray(x["o"])[inside]} for x in (packed, alone)))

    def test_padding_is_skipped_whatever_it_holds(self):
        arrays = self.draw()
        ids = np.stack(
            [np.repeat([-1, 4, -2, 4, -1, 5, -1], [70, 9, 6, 20, 5, 30, 10]), np.full(LENGTH, -1)]
        ).astype(np.int32)
        clean = self.check(arrays, ids)
        for name in self.per_token:
            arrays[name][ids < 0] = np.nan
        dirty = self.run(arrays, ids)
        for name in clean:
            np.testing.assert_array_equal(dirty[name], clean[name], name)
        for name in ("o", *(f"d_{name}" for name in self.per_token)):
            assert not accuracy.widened(dirty[name])[ids < 0].any(), name

    def test_late_token_leaves_earlier_outputs_unchanged(self):
        arrays, other = self.draw(), self.draw(seed=1)
        before = np.asarray(self.run(arrays)["o"])
        for name in self.per_token:
            arrays[name][:, 100] = other[name][:, 100]
        after = np.asarray(self.run(arrays)["o"])
        np.testing.assert_array_equal(after[:, :100], before[:, :100])
        assert relative_error(after[:, 100], before[:, 100]) > 0.1

    def test_halves_chained_through_the_state(self):
        def chained(arrays):
            outputs = []
            for half in (slice(0, 75), slice(75, None)):
                piece = {name: arrays[name][:, half] for name in self.per_token}
                o, state = self.op(**arrays | piece, **self.case.options)
                arrays = arrays | {"initial_state": state}
                outputs.append(o)
            return jnp.concatenate(outputs, axis=1), state

        prepared = self.prepare(self.draw())
        actual = jax.jit(functools.partial(pullback_by_name, chained))(*prepared)
        self.assert_close(actual, self.oracle(*prepared))

    def test_vmap_with_shared_operands(self):
        members = [self.prepare(self.draw(batch=1, length=70, seed=seed)) for seed in range(2)]
        shared = {name: members[0][0][name] for name in self.case.arguments[1::3]}
        cotangents, options = members[0][1], tuple(self.case.options.items())
        own = [name for name in members[0][0] if name not in shared]
        stacked = {name: np.stack([arrays[name] for arrays, _ in members]) for name in own}
        run = jax.vmap(lambda own: both_passes(self.op, own | shared, cotangents, None, options))
        actual = jax.device_get(run(stacked))
        for index, (arrays, _) in enumerate(members):
            expected = self.oracle(arrays | shared, cotangents)
            self.assert_close({name: x[index] for name, x in actual.items()}, expected)

    def test_shard_map_over_heads_that_share_operands(self, run_on_four_devices):
        if jax.device_count() > 1:
            self.check_shard_map()
        elif jax.default_backend() == "cpu":
            run_on_four_devices(type(self)().check_shard_map)
        else:
            pytest.skip("It needs two accelerators.")

    def check_shard_map(self):
        def spec(name):
            return P(*("heads" if letter == "H" else None for letter in self.case.letters(name)))

        arrays = self.draw(batch=1, length=70, heads=2, group=2)
        arrays["initial_state"][:] = 0
        arrays, cotangents = self.prepare(arrays)
        sharded = jax.shard_map(
            lambda arrays: self.op(**arrays, **self.case.options),
            mesh=jax.make_mesh((2,), ("heads",), (AxisType.Auto,), devices=jax.devices()[:2]),
            in_specs=({name: spec(name) for name in self.case.arguments},),
            out_specs=(spec("o"), spec("state")),
        )
        given = {name: arrays[name] for name in self.case.arguments}
        actual = jax.jit(functools.partial(pullback_by_name, sharded))(given, cotangents)
        self.assert_close(actual, self.oracle(arrays, cotangents))


# What an implementation's class may leave to `make test-all`, from the least to the most.
LARGE_SHAPES = tuple(f"test_other_shapes[{index}]" for index in (2, 3, 4))
TRANSFORMS = ("test_halves_chained", "test_vmap", "test_shard_map")
OWN_PROGRAMS = ("test_other_shapes", "test_defaults", *TRANSFORMS)
