import pytest

from safelaunch.core.allocator import allocator_environment

CUDA, PLAIN = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


@pytest.mark.parametrize(
    ("environ", "options"),
    [
        ({}, ""),
        ({CUDA: "max_split_size_mb:128, expandable_segments:True"}, "max_split_size_mb:128,"),
        ({PLAIN: "roundup_power2_divisions:[32:8,>:1]"}, "roundup_power2_divisions:[32:8,>:1],"),
        ({CUDA: "", PLAIN: "max_split_size_mb:128"}, ""),  # an empty variable hides the other from torch as well
    ],
)
def test_expandable_segments_is_merged_with_the_users_options(environ, options):
    assert allocator_environment(environ, gpu=True) == dict.fromkeys(
        {CUDA, *environ}, f"{options}expandable_segments:True"
    )


@pytest.mark.parametrize("name", [CUDA, PLAIN])
def test_the_users_own_refusal_of_expandable_segments_stands(name):
    assert allocator_environment({name: "max_split_size_mb:128, expandable_segments:False"}, gpu=True) == {}


def test_the_users_own_mmap_threshold_stands():
    assert allocator_environment({"MALLOC_MMAP_THRESHOLD_": "65536"}, gpu=False) == {"MALLOC_MMAP_THRESHOLD_": "65536"}
