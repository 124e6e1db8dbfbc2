"""`submit` against a mock queue: the jobs, their options and their scripts."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

import lit_adapt
from lit_adapt.config.loader import load_config
from lit_adapt.launch.slurm import scheduler
from lit_adapt.launch.status import get_run_status
from lit_adapt.pipeline.graph import make_plan
from tests.integration.test_resume import PET_OVERRIDES
from tests.support.factories import make_texts

needs_slurm = pytest.mark.skipif(
    not os.environ.get("LIT_ADAPT_TEST_SLURM"), reason="needs a SLURM to submit to; .ci/run starts one"
)
SPECIAL_CHARACTER_NAME = 'it\'s a "run" $(touch hacked) %j'


@pytest.fixture(autouse=True)
def cluster_description(monkeypatch):
    """Return what a mock `sinfo` and `scontrol show` print, by the program's name or the subject."""
    outputs = {"sinfo": "", "partition": "", "config": ""}
    run_command = scheduler._run_command

    def run_or_describe(*command, **options):
        if command[0] == "sinfo" or "show" in command:
            return next(output for name, output in outputs.items() if name in command)
        return run_command(*command, **options)

    monkeypatch.setattr(scheduler, "_run_command", run_or_describe)
    return outputs


def run_dry_submit(run_cli, *overrides):
    """Return each job's options and script from `submit --dry-run` with `overrides`, by the job's title."""
    exit_status, output, _ = run_cli("submit", *overrides, "--dry-run")
    assert exit_status == 0
    jobs = {}
    for block in output.split("# JOB")[1:]:
        title, command, script = block.split("\n", 2)
        options = dict(option.partition("=")[::2] for option in shlex.split(command)[1:-1])
        jobs[title.partition(": ")[2]] = (options, script.removesuffix("END\n\n"))
    return jobs


GPU_SITE_OVERRIDES = ["site=example", "trainer.accelerator=gpu"]


def test_dry_run_shows_dependencies_and_requests_gpus_only_where_needed(base_overrides, run_cli):
    run_cli("train", *base_overrides, "arms=[tfidf]")
    jobs = run_dry_submit(
        run_cli,
        *base_overrides,
        *GPU_SITE_OVERRIDES,
        "trainer.num_nodes=2",
        "slurm.time=1-12",
        "arms=[base,dapt,tfidf]",
    )
    requests = {
        title: [options.get(f"--{name}") for name in ("partition", "nodes", "ntasks", "gres", "dependency")]
        for title, (options, _) in jobs.items()
    }
    assert requests == {
        "finetune/seed-0": ["gpu", "2", "8", "gpu:4", None],
        "tokenize dapt": ["cpu", "1", "1", None, None],
        "evaluate finetune/seed-0": ["gpu", "1", "1", "gpu:1", "afterok:JOB1"],
        "dapt and 1 more": ["gpu", "2", "8", "gpu:4", "afterok:JOB2"],
        "evaluate dapt+finetune/seed-0": ["gpu", "1", "1", "gpu:1", "afterok:JOB4"],
        "report": ["cpu", "1", "1", None, "afterany:JOB1:JOB2:JOB3:JOB4:JOB5"],
    }
    assert jobs["dapt and 1 more"][0]["--time"] == "1-12"
    assert "\nmodule load cuda\n" in jobs["dapt and 1 more"][1]
    assert not Path("run/submissions").exists()
    assert list(run_dry_submit(run_cli, *base_overrides, "slurm.one_job=true")) == ["all stages"]


@pytest.mark.parametrize(
    "extra_overrides",
    [
        ["arms=[base,tapt,dapt,dapt+tapt]"],
        ["arms=[base,tapt,dapt,dapt+tapt]", "trainer.strategy=ddp"],
        ["arms=[base,tapt,dapt,knn]"],
        ["arms=[knn,random,frozen,tfidf]"],
        [*PET_OVERRIDES, "arms=[base,pet,ipet,dapt+pet]"],
    ],
)
def test_four_arms_and_five_seeds_are_at_most_15_jobs_in_dependency_order(
    base_overrides, run_cli, extra_overrides
):
    overrides = [*base_overrides, *GPU_SITE_OVERRIDES, *extra_overrides, "seeds=[0,1,2,3,4]"]
    jobs = run_dry_submit(run_cli, *overrides)
    assert len(jobs) <= 15
    if "trainer.strategy=ddp" not in extra_overrides:
        assert {options.get("--gres") for options, _ in jobs.values()} == {None, "gpu:1"}

    plan = make_plan(load_config(None, overrides), download=False)
    job_by_key = {}
    for job_number, (options, script) in enumerate(list(jobs.values())[:-1], start=1):
        available_jobs = {f"JOB{job_number}", *re.findall(r"JOB\d+", options.get("--dependency", ""))}
        for key in re.search(r" job (\S+) ", script.splitlines()[-1])[1].split(","):
            assert {job_by_key[upstream.key] for upstream in plan.get_stage(key).upstream} <= available_jobs
            assert plan.get_stage(key).resource == "cpu" or "--gres" in options
            assert job_by_key.setdefault(key, f"JOB{job_number}") == f"JOB{job_number}"
    assert len(job_by_key) == len(plan.stages)


def test_a_long_stage_has_its_own_job_and_a_partial_failure_blocks_only_dependants(base_overrides, run_cli):
    Path("domain.txt").write_text("\n".join(" ".join(make_texts(8, seed)) for seed in range(100, 400)))
    overrides = [*base_overrides, *GPU_SITE_OVERRIDES, "arms=[dapt]", "seeds=[0,1]"]
    jobs = run_dry_submit(run_cli, *overrides, "steps.dapt.max_steps=12500", "steps.dapt.batch_size=256")
    assert {title: options.get("--gres") for title, (options, _) in jobs.items()} == {
        "tokenize dapt": None,
        "dapt": "gpu:4",
        "dapt+finetune/seed-0 and 3 more": "gpu:1",
        "report": None,
    }
    # One seed's failure must not cancel the job that evaluates the other.
    jobs = run_dry_submit(run_cli, *overrides, "trainer.strategy=ddp")
    assert jobs["evaluate dapt+finetune/seed-0 and 1 more"][0]["--dependency"] == "afterany:JOB2"


@pytest.mark.parametrize(
    ("extra_overrides", "expected"),
    [
        ([], {"--mail-type": "FAIL"}),
        (["slurm.cpu_options=[--qos=short]"], {"--mail-type": "FAIL", "--qos": "short"}),
        (["slurm.cpu_partition=null"], {"--mail-type": "FAIL", "--reservation": "ours"}),
    ],
)
def test_options_that_select_gpu_nodes_do_not_go_to_cpu_jobs(
    base_overrides, run_cli, extra_overrides, expected
):
    sbatch_options = {"--constraint": "a100", "--qos": "gpu", "--gpus-per-task": "1", "--reservation": "ours"}
    sbatch_options["--mail-type"] = "FAIL"
    setting = f"slurm.options=[{','.join(map('='.join, sbatch_options.items()))}]"
    jobs = run_dry_submit(
        run_cli, *base_overrides, *GPU_SITE_OVERRIDES, "arms=[base]", setting, *extra_overrides
    )
    gpu_job, report_job = (options for options, _ in jobs.values())
    assert {
        name: value for name, value in gpu_job.items() if name in (*sbatch_options, "--gres")
    } == sbatch_options
    assert {name: value for name, value in report_job.items() if name in sbatch_options} == expected


@pytest.mark.parametrize(
    ("outputs", "extra_overrides", "expected_cpus", "expected_gibibytes"),
    [
        ({}, [], "10", None),
        ({}, ["seeds=[0]"], "4", None),
        ({}, ["trainer.parallel_stages=3"], "6", None),
        ({}, ["arms=[base,tapt]", "slurm.one_job=true"], "12", None),
        ({"sinfo": "64|512000|(null)\n32|256000|gpu:a100:4(S:0-1),shard:8\n"}, [], "8", None),
        ({"config": "DefMemPerCPU            = 1000\n"}, [], "10", 14),
        ({"config": "DefMemPerCPU = 1000", "sinfo": "48|49152|gpu:4\n"}, [], "10", 12),
        ({"config": "DefMemPerCPU = 1000", "partition": "DefMemPerNode=64000"}, [], "10", None),
        ({"config": "DefMemPerCPU = 1000"}, ["slurm.options=[--mem-per-cpu=4G]"], "10", None),
        ({}, ["slurm.options=[--cpus-per-gpu=6]"], None, None),
        ({}, ["slurm.cpus_per_task=2", "slurm.memory=2048M"], "2", 2),
    ],
)
def test_a_gpu_job_requests_cpus_and_memory_for_its_concurrent_stages(
    base_overrides, run_cli, cluster_description, outputs, extra_overrides, expected_cpus, expected_gibibytes
):
    cluster_description |= outputs
    overrides = [
        "arms=[base]",
        "seeds=[0,1,2,3,4]",
        "trainer.accelerator=gpu",
        "trainer.parallel_stages=auto",
    ]
    (options, _), *_ = run_dry_submit(
        run_cli, *base_overrides, *overrides, "slurm.partition=gpu", *extra_overrides
    ).values()
    gibibytes = int(options["--mem"].removesuffix("M")) // 1024 if "--mem" in options else None
    assert (options.get("--cpus-per-task"), gibibytes) == (expected_cpus, expected_gibibytes)


def test_the_site_overrides_the_recipe_and_the_command_line_overrides_the_site(tmp_path):
    (tmp_path / "recipe.yaml").write_text("site: example\nslurm: {account: a, memory: 1G, gpu_type: a100}\n")
    slurm = load_config(tmp_path / "recipe.yaml", ["slurm.memory=2G"]).slurm
    assert (slurm.gpu_type, slurm.account, slurm.memory, slurm.time) == ("a100", "my-group", "2G", "04:00:00")


@pytest.mark.parametrize("limit", ["5", "05:30", "00:06:00", "4h"])
def test_a_time_limit_must_exceed_the_warning_period(limit):
    with pytest.raises(lit_adapt.UserError, match=r"slurm\.time must be"):
        load_config(None, [f"slurm.time={limit}"])


@pytest.fixture
def mock_queue(monkeypatch):
    """Mock a queue in which nothing runs. Return the submitted scripts, with the queue as `jobs`."""

    class ScriptList(list):
        jobs: dict

    scripts = ScriptList()
    scripts.jobs = {}

    def submit_job(options, script):
        scripts.append(script)
        name, comment = (option.partition("=")[2] for option in options[:2])
        job = scheduler.Job(str(len(scripts)), name, "PENDING", comment, "Priority")
        scripts.jobs[job.id] = job
        return job.id

    monkeypatch.setattr(scheduler, "list_user_jobs", lambda **_: dict(scripts.jobs))
    monkeypatch.setattr(scheduler, "submit_job", submit_job)
    monkeypatch.setattr(
        scheduler, "cancel_jobs", lambda job_ids: [scripts.jobs.pop(job_id) for job_id in job_ids]
    )
    return scripts


def run_bash(script):
    return subprocess.run(["bash"], input=script, text=True, capture_output=True, cwd="/")


def test_scripts_run_the_copied_code_and_quote_special_characters_in_paths(
    base_overrides, run_cli, project_directory, monkeypatch, mock_queue
):
    shutil.copytree(
        project_directory, project_directory / SPECIAL_CHARACTER_NAME, ignore=shutil.ignore_patterns("it's*")
    )
    monkeypatch.chdir(SPECIAL_CHARACTER_NAME)
    assert run_cli("submit", *base_overrides, "arms=[tfidf]")[0] == 0
    (copied_main_path,) = Path("run/submissions").glob("*/code/lit_adapt/__main__.py")
    copied_main_path.write_text("print('copied')\n" + copied_main_path.read_text())
    assert [run_bash(script).stdout.partition("\n")[0] for script in mock_queue] == ["copied"] * 2
    assert json.loads(Path("run/results.json").read_text())["arms"]["tfidf"]["mean"] == 1
    assert not [*project_directory.rglob("hacked"), *Path("/").glob("hacked")]


def test_a_job_whose_input_changed_in_the_queue_fails_and_status_gives_the_reason(
    base_overrides, run_cli, mock_queue
):
    run_cli("submit", *base_overrides, "arms=[tfidf]")
    shutil.copy("test.jsonl", "train.jsonl")
    mock_queue.jobs.clear()
    process = run_bash(mock_queue[0])
    Path(get_run_status(Path("run"))[0].log).write_text(process.stderr)
    assert process.returncode == 2
    assert (
        "tfidf, failed: Its job ended. error: An input file or model changed" in run_cli("status", "run")[1]
    )


@pytest.mark.parametrize(
    "setting", ["task.train=nope.csv", "model=nobody/nothing", "steps.dapt.max_length=999"]
)
def test_nothing_is_submitted_after_a_user_error(base_overrides, run_cli, mock_queue, setting):
    assert run_cli("submit", *base_overrides, setting)[0] == 2
    assert mock_queue == []


def test_submitting_again_replaces_only_the_jobs_that_have_a_missing_dependency_or_stale_settings(
    base_overrides, run_cli, mock_queue
):
    overrides = [*base_overrides, "arms=[dapt]", "trainer.accelerator=gpu"]
    jobs = mock_queue.jobs
    run_cli("submit", *overrides)
    assert run_cli("submit", *overrides)[1].count("already queued, as job") == 3
    assert (
        "2 more: already queued by another run, as job 2" in run_cli("submit", *overrides, "run_dir=other")[1]
    )
    assert run_cli("cancel", "other")[1] == "Cancelled 1 jobs.\n"
    assert get_stage_states("other")["report"] == "cancelled"
    assert run_cli("submit", *overrides, "slurm.one_job=true")[0] == 2
    assert list(jobs) == ["1", "2", "3"]

    del jobs["1"]  # its dependants can never start
    run_cli("submit", *overrides)
    assert list(jobs) == ["5", "6", "7"]
    # Adaptation stays in its job. The earlier report would overwrite the new one.
    run_cli("submit", *overrides, "task.metric=accuracy")
    assert list(jobs) == ["5", "6", "8", "9"]
    assert [status.job for status in get_run_status(Path("run"))] == ["5", "6", "8", "8", "9"]
    assert "scancel 5 6 8" in run_cli("submit", *overrides, "arms=[tfidf]")[1]


def test_a_stage_that_failed_in_a_running_job_is_submitted_again(base_overrides, run_cli, mock_queue):
    overrides = [*base_overrides, "arms=[base]", "seeds=[0,1]"]
    jobs = mock_queue.jobs
    run_cli("submit", *overrides)
    jobs["1"] = jobs["1"]._replace(state="RUNNING")
    plan = make_plan(load_config(None, overrides), download=False)
    plan.store.write_failure(plan.stages[0], "The disk is full.")
    run_cli("submit", *overrides)
    assert [status.job for status in get_run_status(Path("run"))] == ["3", "3", "1", "1", "4"]
    assert list(jobs) == ["1", "3", "4"]


def test_a_rejected_job_rolls_back_the_submission(base_overrides, run_cli, monkeypatch, mock_queue):
    run_cli("submit", *base_overrides, "arms=[tfidf]")
    expected = (dict(mock_queue.jobs), get_run_status(Path("run")))
    submit_job = scheduler.submit_job

    def submit_up_to_limit(options, script):
        if len(mock_queue.jobs) == 4:
            raise lit_adapt.UserError("sbatch failed: QOSMaxSubmitJobPerUserLimit.")
        return submit_job(options, script)

    monkeypatch.setattr(scheduler, "submit_job", submit_up_to_limit)
    exit_status, _, error = run_cli("submit", *base_overrides, "arms=[tfidf,base,dapt,tapt]")
    assert (exit_status, "slurm.one_job=true" in error, len(mock_queue)) == (2, True, 4)
    assert (mock_queue.jobs, get_run_status(Path("run"))) == expected


def run_next_job(mock_queue, run_cli):
    """Run the oldest job of `mock_queue` in this process, and return its exit status."""
    job_id = next(iter(mock_queue.jobs))
    command = shlex.split(mock_queue[int(job_id) - 1].splitlines()[-1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", job_id)
        exit_status = run_cli(*command[command.index("lit_adapt") + 1 :])[0]
    del mock_queue.jobs[job_id]  # a KeyError means that the job cancelled itself
    return exit_status


@pytest.mark.parametrize(("one_job", "expected_exit_statuses"), [(False, [1, 0, 0, 0]), (True, [1])])
def test_each_round_of_a_sweep_submits_the_next_without_retrying_a_failed_trial(
    base_overrides, run_cli, mock_queue, one_job, expected_exit_statuses
):
    sweep = "steps.finetune.sweep=[{lr: 1e30}, {weight_decay: 0.1}, {weight_decay: 0.2}]"
    overrides = [*base_overrides, "arms=[base]", "seeds=[0,1]", sweep, f"slurm.one_job={one_job}"]
    run_cli("submit", *overrides)
    assert get_stage_states()["sweep of finetune in base"] == "open"
    assert ": job " not in run_cli("submit", *overrides)[1]
    exit_statuses = []
    while mock_queue.jobs:
        exit_statuses.append(run_next_job(mock_queue, run_cli))
    assert exit_statuses == expected_exit_statuses
    results = json.loads(Path("run/results.json").read_text())
    assert [failure["stage"] for failure in results["failures"]] == ["finetune/seed-0 [lr=1e+30]"]
    assert [stage["reused"] for stage in results["stages"]] == [False] * 5
    assert sorted(get_stage_states().values()) == ["failed"] + ["finished"] * 6


@pytest.fixture
def remote_queue(monkeypatch):
    """Return the jobs of a mock cluster, `far`, whose only partition is hidden. The local one has none."""
    jobs = {}

    def run_mock_command(command, *, env, **_):
        program, *arguments = command
        options = dict(argument.partition("=")[::2] for argument in arguments)
        output = ""
        if options.get("--clusters", env.get("SLURM_CLUSTERS")) != "far":
            assert program == "squeue"
        elif program == "sbatch":
            assert ";" not in options.get("--dependency", "")
            job_number = str(len(jobs) + 9)
            jobs[job_number] = f"{job_number}|{options['--job-name']}|PENDING|{options['--comment']}|Priority"
            output = f"{job_number};far\n"
        elif program == "squeue":
            output = "\n".join(["CLUSTER: far", *(jobs.values() if "--all" in options else ())])
        elif program == "scancel":
            for job_number in filter(str.isdecimal, arguments):
                del jobs[job_number]
        return subprocess.CompletedProcess(command, 0, output, "")

    monkeypatch.setattr(scheduler, "subprocess", SimpleNamespace(run=run_mock_command))
    return jobs


@pytest.mark.parametrize("source", ["option", "environment"])
def test_jobs_in_another_clusters_hidden_partition_are_listed_and_cancelled(
    base_overrides, run_cli, remote_queue, source
):
    overrides = [*base_overrides, "arms=[tfidf]"]
    with pytest.MonkeyPatch.context() as patch:
        if source == "environment":
            patch.setenv("SLURM_CLUSTERS", "far")
        options = ["slurm.options=[--clusters=far]"] if source == "option" else []
        assert [run_cli("submit", *overrides, *options)[0] for _ in range(2)] == [0, 0]
    assert run_cli("submit", *overrides)[0] == 0
    assert run_cli("submit", *overrides, "slurm.options=[--clusters=near]")[0] == 2
    assert list(remote_queue) == ["9", "10"]
    assert set(get_stage_states().values()) == {"queued"}
    assert run_cli("cancel", "run")[1] == "Cancelled 2 jobs.\n"
    assert remote_queue == {}


def test_a_resubmission_requests_gpus_according_to_the_cluster_that_it_adopts(
    base_overrides, run_cli, remote_queue, monkeypatch
):
    monkeypatch.setattr(scheduler, "has_gpus", lambda partition, cluster="": cluster != "far")
    overrides = [*base_overrides, "trainer.accelerator=auto"]
    assert run_cli("submit", *overrides, "arms=[tfidf]", "slurm.options=[--clusters=far]")[0] == 0
    submitted_options = []
    submit_job = scheduler.submit_job

    def record_options(options, script):
        submitted_options.extend(options)
        return submit_job(options, script)

    monkeypatch.setattr(scheduler, "submit_job", record_options)
    assert run_cli("submit", *overrides, "arms=[tfidf,base]")[0] == 0
    assert "--clusters=far" in submitted_options
    assert not any(option.startswith(("--gres", "--gpus")) for option in submitted_options)


def test_an_array_task_requeues_only_itself(monkeypatch):
    calls = []
    for name, value in {"JOB_ID": "7", "ARRAY_JOB_ID": "7", "ARRAY_TASK_ID": "3"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setattr(scheduler, "_run_command", lambda *command: calls.append(command))
    assert scheduler.requeue_current_job()
    assert calls == [("scontrol", "requeue", "7_3")]


def test_a_debug_run_does_not_affect_a_submission(base_overrides, run_cli, mock_queue):
    for command in (["train", "debug=true"], ["submit"], ["train", "debug=true"]):
        assert run_cli(*command, *base_overrides, "arms=[tfidf]")[0] == 0
    assert set(get_stage_states().values()) == {"queued"}


def test_a_requeue_is_retried_after_a_controller_timeout(monkeypatch):
    responses = [
        subprocess.CompletedProcess([], return_code, "", "Socket timed out") for return_code in (1, 1, 0)
    ]
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setattr(scheduler, "_RETRY_DELAYS_SECONDS", (0, 0))
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: responses.pop(0))
    assert scheduler.requeue_current_job()
    assert responses == []


def get_stage_states(run_dir="run"):
    return {status.name: status.state for status in get_run_status(Path(run_dir))}
