"""Tests what a package that is built on Ray finds under `--as-ray`, where there is no wheel."""

import textwrap


def run(sandbox, source):
    done = sandbox.roost("run", "--as-ray", sandbox.write("s.py", textwrap.dedent(source)))
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_package_can_probe_for_rays_version_and_parts(sandbox):
    source = """
        import importlib.metadata, importlib.util, ray
        print(ray.__version__, importlib.metadata.version("ray"))
        for name in "util.queue", "serve", "tune", "nothing", "util.nothing", "_private.nothing":
            print(importlib.util.find_spec(f"ray.{name}") is not None)
    """
    assert run(sandbox, source) == ["2.60.0"] * 2 + ["True"] * 2 + ["False"] * 4


def test_a_lazy_import_of_ray_works_and_a_reference_calls_back(sandbox):
    source = """
        import importlib.util, queue, sys
        spec = importlib.util.find_spec("ray")
        ray = sys.modules["ray"] = importlib.util.module_from_spec(spec)
        importlib.util.LazyLoader(spec.loader).exec_module(ray)

        ray.init(num_cpus=1)
        invert, heard = ray.remote(lambda n: 1 / n), queue.SimpleQueue()
        invert.remote(4)._on_completed(heard.put)
        print(heard.get())
        invert.remote(0)._on_completed(heard.put)
        print(isinstance(heard.get(), ray.exceptions.RayTaskError))
    """
    assert run(sandbox, source) == ["0.25", "True"]


def test_the_older_ways_to_call_and_to_find_the_dashboard(sandbox):
    source = """
        import ray

        url = ray.init(num_cpus=1, include_dashboard=True).dashboard_url
        print(bool(url) and ray.worker.get_dashboard_url() == url)
        halves = ray.remote(lambda a, b: divmod(a, b))._remote([7], {"b": 2}, num_returns=2)
        print(*ray.get(halves))

        @ray.remote
        class Echo:
            def say(self, word):
                return word

        print(ray.get(Echo._remote(num_cpus=0).say._remote(args=["hi"])))
    """
    assert run(sandbox, source) == ["True", "3", "1", "hi"]
