"""Every row of the matrix, forced, against the reference."""

import pytest

import quantkit as qk
from quantkit.backends.samples import cases
from quantkit.backends.samples.proof import fault

MATRIX = qk.capabilities()
TABLES = MATRIX.tables


def _rows_and_gaps():
    for backend in TABLES.backends:
        for op in TABLES.ops:
            for dtype in TABLES.dtypes_of(op):
                marks = [pytest.mark.backend(backend)]
                support = MATRIX.supports(op, backend, dtype)
                if not support:
                    marks.append(pytest.mark.skip(reason=f"{op} on {backend} for {dtype}: {support.reason}"))
                    yield pytest.param(None, dtype, id=f"{backend}.{op}-{dtype}", marks=marks)
                for row in MATRIX.rows(op, backend, dtype):
                    yield pytest.param(row, dtype, id=f"{row.id}-{dtype}", marks=marks)


@pytest.mark.parametrize(("row", "dtype"), list(_rows_and_gaps()))
def test_kernel_equals_the_reference(row, dtype, load_backend):
    backend = load_backend(row.backend)
    if obstacle := MATRIX.obstacle(row):
        pytest.skip(obstacle)
    accepted = [case for case in cases(row.op, dtype) if not row.broken(case.op.facts())]
    assert accepted, "no sample meets this row's conditions"
    faults = [fault(backend, row.id, case, max_error=row.max_error) for case in accepted]
    assert not any(faults), "\n".join(filter(None, faults))


def test_rows_and_kernels_match_one_to_one(backend):
    rows = {row.id for row in TABLES.kernels if row.backend == backend}
    assert MATRIX.backend(backend).kernel_ids() == rows


def test_every_cell_has_a_kernel_or_a_gap():
    stated = {(row.backend, row.op, dtype) for row in (*TABLES.kernels, *TABLES.gaps) for dtype in row.dtypes}
    assert stated == {
        (b, op, dtype) for b in TABLES.backends for op in TABLES.ops for dtype in TABLES.dtypes_of(op)
    }


@pytest.mark.parametrize("op", sorted({row.op for row in TABLES.kernels}))
def test_ops_state_the_facts_that_the_matrix_declares(op):
    declared = TABLES.ops[op]
    facts = [case.op.facts() for dtype in TABLES.dtypes_of(op) for case in cases(op, dtype)]
    assert {frozenset(stated) for stated in facts} == {frozenset(declared)}
    for name, domain in declared.items():
        assert domain is None or {stated[name] for stated in facts} == set(domain)


def test_four_bit_samples_need_no_model_to_be_loaded_first(python):
    source = "from quantkit.backends.samples import cases; print(cases('block_fc', 'float32')[0].op.bits)"
    assert python(source) == "4"
