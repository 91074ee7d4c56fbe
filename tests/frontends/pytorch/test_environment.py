import pytest

from npudbg.frontends.pytorch.environment import allocator_setting


@pytest.fixture
def read(monkeypatch):
    def setting_of(text, variable="PYTORCH_NPU_ALLOC_CONF", has_giant_pages=True):
        monkeypatch.setenv(variable, text)
        return allocator_setting(has_giant_pages)

    return setting_of


@pytest.mark.parametrize("variable", ["PYTORCH_NPU_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("", "caching"),
        ("expandable_segments:True, segment_size_mb:40", "expandable,segment_size_mb=40"),
        ("segment_size_mb:40,base_addr_aligned_kb:4", "caching"),
        ("per_process_memory_fraction:0.5", "caching,memory_fraction=0.5"),
        ("per_process_memory_fraction:0", "caching,memory_fraction=1e-06"),
        (
            "roundup_power2_divisions:[256:1,>:8],page_size:1g",
            "caching,roundup_power2_divisions=[256:1,>:8],page_size=1g",
        ),
        (
            "large_segment_size_mb:32,max_non_split_rounding_mb:64",
            "caching,large_segment_size_mb=32,max_non_split_rounding_mb=64",
        ),
        ("throw_on_npumalloc_oom:True", "caching,throw_on_npumalloc_oom=True"),
        ("pinned_use_background_threads:True,pinned_mem_register:False,release_lock_on_npumalloc:True", "caching"),
        ("pinned_reserve_segment_size_mb:8,pinned_max_round_threshold_mb:8,pinned_max_cached_size_mb:0", "caching"),
        ("multi_stream_lazy_reclaim:True,pin_memory_expandable_segments:False", "caching"),
    ],
)
def test_what_a_card_takes(read, variable, text, policy):
    assert read(text, variable) == (policy, [])


def test_giant_pages_need_a_chip_that_has_them(read):
    assert read("page_size:1g", has_giant_pages=False).policy == "caching"


@pytest.mark.parametrize(
    ("text", "policy"),
    [
        ("memory_fraction:0.5", "caching,memory_fraction=0.5"),
        ("expandable_segments:True,garbage_collection_threshold:0.6", "expandable,garbage_collection_threshold=0.6"),
        ("expandable_segments:True,segment_size_mb:2", "expandable,segment_size_mb=2"),
        ("max_split_size_mb:20", "caching,max_split_size_mb=20"),
    ],
)
def test_what_only_npudbg_takes_works_with_a_warning(read, text, policy):
    setting = read(text)
    (warning,) = setting.warnings
    assert setting.policy == policy
    assert "a card refuses" in warning


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("expandable_segment:True", "Did you mean expandable_segments?"),
        ("expandable_segments:true", "True or False"),
        ("multi_stream_lazy_reclaim:1", "True or False"),
        ("pinned_max_cached_size_mb:lots", "a number"),
        ("per_process_memory_fraction:1.5", "from 0 to 1"),
        ("base_addr_aligned_kb:32", "from 0 to 16"),
        ("page_size:2m", "1g"),
        ("segment_size_mb:600", "to 512"),
        ("garbage_collection_threshold:1", "a number"),
        ("large_segment_size_mb:64,max_split_size_mb:32", "not be above"),
        ("expandable_segments:True,max_split_size_mb:64", "does not go together"),
    ],
)
def test_what_nothing_takes(read, text, complaint):
    with pytest.raises(ValueError, match=f"^PYTORCH_NPU_ALLOC_CONF=.*{complaint}"):
        read(text)


def test_both_variables_at_once_are_an_error(read):
    read("page_size:1g")
    with pytest.raises(RuntimeError, match="both set"):
        read("page_size:1g", "PYTORCH_ALLOC_CONF")
