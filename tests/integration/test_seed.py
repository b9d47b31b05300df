"""`seed`: unseeded scripts become comparable, and still behave like themselves."""

import random

import numpy as np

from support.project import HERE, outcome

TWO = HERE.replace("}}", ", env: {V: [a, b]}}}")
DRAWS = "import random, numpy as np\nprint(random.random(), np.random.rand())\n"


def drawn(seed):
    return f"{random.Random(seed).random()} {np.random.RandomState(seed).rand()}"


def test_the_seed_is_the_cases_and_a_scripts_own_wins(project):
    project.scripts(
        c=DRAWS, own=f"import random, numpy\nrandom.seed(5)\nnumpy.random.seed(5)\n{DRAWS}"
    )
    project.matrix(
        HERE,
        "cases: {default: {run: c.py}, seven: {run: c.py, seed: 7}, own: {run: own.py},",
        " none: {run: c.py, seed: none}}",
    )
    logs = {name: project.log(cell).strip() for name, cell in project.by_case(status=0).items()}
    assert [logs["default"], logs["seven"], logs["own"]] == [drawn(0), drawn(7), drawn(5)]
    assert logs["none"] != drawn(0)


def test_seeding_imports_nothing_and_the_stacks_hash_seed_wins(project):
    project.scripts(
        c="""
            import os, sys
            assert not {"numpy", "torch"} & set(sys.modules)
            assert os.environ["PYTHONHASHSEED"] == "3"
        """
    )
    project.matrix(HERE.replace("}}", ", env: {PYTHONHASHSEED: 3}}}"), "cases: {c: {run: c.py}}")
    assert outcome(project.run()[0]) == "pass"


def test_generators_and_workers_each_have_their_own_numbers(project):
    project.scripts(
        c="""
            import multiprocessing, random
            import numpy as np
            def draw():
                return [random.random(), random.Random().random(), np.random.default_rng().random()]
            def work(results):
                results.put(draw())
            if __name__ == "__main__":
                numbers = draw() + draw()
                for method in ("fork", "fork", "spawn", "spawn"):
                    context = multiprocessing.get_context(method)
                    results = context.SimpleQueue()
                    worker = context.Process(target=work, args=(results,))
                    worker.start()
                    numbers += results.get()
                    worker.join()
                assert len(set(numbers)) == 18
                print(numbers[:12])
        """
    )
    project.matrix(TWO, "cases: {c: {run: c.py}}")
    assert project.run()[1]["divergence"]["verdict"] == "identical"


def test_repeats_have_their_own_seeds_so_only_what_fails_by_chance_is_flaky(project):
    project.scripts(prints=DRAWS, chance="import random\nassert random.random() < 0.5")
    project.matrix(
        TWO,
        "cases: {prints: {run: prints.py}, named: {run: prints.py, outputs: stdout},",
        " chance: {run: chance.py}}",
    )
    cells = project.run("--repeat", "3", status=1)
    assert [cell["status"] for cell in cells] == ["pass"] * 4 + ["flaky"] * 2
    assert all(drawn(seed) in project.log(cells[0]) for seed in range(3))
