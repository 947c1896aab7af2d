"""The servers' `sitecustomize`. It lets a CPU build of vLLM that has only the AVX2 kernels run on a newer CPU."""

import sys
from importlib.machinery import PathFinder
from importlib.util import spec_from_file_location


class Avx2Instead:
    """Last among the finders, so it is asked only for a module that the build lacks."""

    @staticmethod
    def find_spec(name, path=None, target=None):
        built = name in ("vllm._C", "vllm._C_AVX512") and PathFinder.find_spec("vllm._C_AVX2", path)
        return spec_from_file_location(name, built.origin) if built else None


sys.meta_path.append(Avx2Instead)
