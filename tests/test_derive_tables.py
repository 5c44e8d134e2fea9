import pytest

from tools import derive_tables, torch_checks


@pytest.mark.parametrize(
    ("versions", "covered"),
    [
        ("all_version", True),
        (["v2.2", "newest"], True),
        (["v2.1", "v2.12"], False),
        ("v2.1, v2.2", False),
        ("v2.1, v2.13", True),
        (None, False),
    ],
)
def test_versions_compare_as_numbers(versions, covered):
    assert derive_tables.covers(versions) == covered


def test_each_overload_gets_its_own_aclnn_call(tmp_path):
    (tmp_path / "Twist.cpp").write_text(
        "Tensor twist(Tensor x, Tensor by) {\n  EXEC_NPU_CMD(aclnnTwistWeightNz);\n  EXEC_NPU_CMD(aclnnTwist);\n}\n"
        "Tensor twist_symint(Tensor x, Scalar by) {\n  EXEC_NPU_CMD(aclnnTwists);\n}\n"
    )
    assert derive_tables.kernel_definitions(tmp_path) == {
        "twist": [(["Tensor", "Tensor"], "aclnnTwist"), (["Scalar", "Tensor"], "aclnnTwists")]
    }


def test_an_op_has_the_dtypes_of_all_its_spellings(tmp_path):
    pages = dict.fromkeys(derive_tables.PAGES, "") | {
        "torch.md": "### torch.twist\n`input`仅支持fp16、int8\n### torch.other\n`input`仅支持bool",
        "torch-Tensor.md": "### Tensor.twist_\n`self`仅支持bf16",
    }
    for name, text in pages.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    assert derive_tables.dtype_rows(tmp_path, {"twist"}) == [("twist", "bfloat16 float16 int8", "torch.md")]


def test_a_check_belongs_to_the_kernels_that_reach_it_in_our_version(tmp_path):
    for path in (f"{torch_checks.KERNEL_SOURCES}/Twist.cpp", *torch_checks.HELPERS):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).touch()
    (tmp_path / torch_checks.KERNEL_SOURCES / "Twist.cpp").write_text("""
        void vet(int n) { TORCH_CHECK_INDEX(f(n, 1), "a, " "b ", n + 1, "." + OPS_ERROR(ErrCode::VALUE)); }
        void old() { TORCH_CHECK(false, "for an old CANN"); }
        #if VERSION_BETWEEN(V2R1, V2R4)
        Tensor twist(Tensor x) { TORCH_CHECK(false, "for an old torch"); }
        #else
        Tensor twist(Tensor x) { DO_COMPATIBILITY(aclnnTwist, old()); vet(1); } // TORCH_CHECK(false, "comment")
        #endif
    """)
    check = torch_checks.Check("Twist.cpp", "IndexError", "OPS.VALUE", "a, b {}.")
    assert torch_checks.checks_by_kernel(tmp_path, {"twist"}) == {check: {"twist"}}


def test_an_older_fused_op_has_no_aclnn_kernel_in_our_version():
    entries = [
        {"func": "twist.out(Tensor x)", "acl_op": "all_version", "op_api": ["v2.1", "v2.4"]},
        {"func": "turn(Tensor x)", "acl_op": "all_version", "op_api": "all_version"},
    ]
    assert derive_tables.older_op_rows({"custom": entries, "symint": []}) == [("twist.out", "twist_out")]


def test_only_the_first_inputs_of_tests_that_run_count(tmp_path):
    (tmp_path / "test_twist.py").write_text(
        "class T:\n    def test_a(self):\n        [[np.int8, 0, (2,)], [np.int64, 0, (2,)]]\n\n"
        "    @unittest.skip\n    def test_b(self):\n        [[np.int16, 0, (2,)]]\n"
    )
    assert [row[:2] for row in derive_tables.tested_rows(tmp_path, ["test_twist.py"], {"twist"})] == [("twist", "int8")]
