#!/bin/bash
# Runs a script with one task per GPU and torchrun's variables, and requeues it shortly before the time limit.
#
#   sbatch run_slurm.sh                        # trains ddp_mnist.py, with a checkpoint of this job's own
#   sbatch --nodes=2 --gres=gpu:4 --ntasks-per-node=4 --cpus-per-task=4 --mem=64G run_slurm.sh SCRIPT [ARGS...]
#   sbatch --gres=none --ntasks=4 run_slurm.sh SCRIPT [ARGS...]      # a CPU cluster
#
# To outlive the limit, SCRIPT must save and exit non-zero on SIGTERM, and resume when it is run again.
# Variables: PYTHON; MAX_RESTARTS (10); MASTER_ADDR, if you must name rank 0's node yourself; and STOP_SIGNAL=USR1
# for Lightning, which exits 0 on SIGTERM, but saves and requeues itself on SIGUSR1.
#
# Don't use --gpus-per-task: it hides the other tasks' GPUs, and NCCL then fails where Slurm enforces that.
# Memory and CPUs are left to your command line: Slurm rejects a job that asks for either in two ways.
#SBATCH --gres=gpu:1
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append

say() { echo "run_slurm.sh: $*" >&2; }
die() { say "$@"; exit 1; }
[[ -n $SLURM_JOB_ID ]] || die "submit this with 'sbatch run_slurm.sh'. Without Slurm, use 'python SCRIPT' or torchrun."
warned=
trap 'warned=1' USR1
trap : TERM # on scancel and preemption, stay until the ranks have saved

# Prints fields of Slurm's record of this job, each followed by |. `scontrol show job` would mix the job's name and
# comment in with them. One task of a job array has the array's own id, which lists all of its tasks, so pick our line.
record() (
    unset "${!SQUEUE_@}" SLURM_TIME_FORMAT # your own defaults could hide the job, or change a field
    squeue --noheader --jobs="$SLURM_JOB_ID" --Format="JobID:|$(printf ',%s:|' "$@")" | sed -n "s/^$SLURM_JOB_ID|//p"
)

# A job that is submitted from inside another inherits that job's variables, and Slurm replaces only some. srun would
# take the rest for requests, and a script would take the other job's restart for its own, and resume. So a variable
# stays only if it can't be another job's. To give srun any other, export it at the marked line below.
forget_other_jobs() {
    local name tasks cpus sharing per_node per_gpu per_task binding restarts array_index
    IFS='|' read -r tasks cpus sharing per_node per_gpu per_task binding restarts array_index _ <<<"$(
        record NumTasks NumCPUs OverSubscribe NTPerNode cpus-per-tres tres-per-task tres-bind RestartCnt ArrayTaskID
    )"
    [[ -n $tasks ]] || die "squeue did not find job $SLURM_JOB_ID."

    # You may set these three yourself. They are another job's if they came with a rank, or with the parts that Slurm
    # lists beside a binding of its own. That binding may name CPUs that this job doesn't have, and srun would fail.
    [[ -z $RANK ]] || unset MASTER_ADDR OMP_NUM_THREADS
    [[ $SLURM_CPU_BIND != *,"$SLURM_CPU_BIND_TYPE$SLURM_CPU_BIND_LIST" ]] || unset SLURM_CPU_BIND
    for name in "${!SLURM_@}" "${!SLURMD_TRES_@}" "${!SRUN_@}" "${!TORCHELASTIC_@}" {GROUP,ROLE}_{RANK,WORLD_SIZE}; do
        case ${name#SLURM_} in
        # Settings of yours, or of your site.
        CONF* | CPU_BIND | EXACT | HINT | MPI_TYPE | SPANK_* | TMPDIR) true ;;
        # Slurm writes these anew for every job.
        JOB_ID | JOB_NAME | JOB_NODELIST | JOB_NUM_NODES | JOB_CPUS_PER_NODE | JOB_PARTITION) true ;;
        JOBID | NODELIST | NNODES | CPUS_ON_NODE | CLUSTER_NAME | SUBMIT_*) true ;;
        # And these, if the record shows that this job has any.
        ARRAY_*) [[ $array_index != N/A ]] ;;
        CPUS_PER_GPU) [[ $per_gpu != N/A ]] ;;
        GPUS_PER_TASK | TRES_PER_TASK) [[ $per_task != N/A ]] ;;
        GPU_BIND | TRES_BIND) [[ $binding != N/A ]] ;;
        NTASKS_PER_NODE) ((per_node > 0)) ;;
        RESTART_COUNT) ((restarts > 0)) ;;
        # An inherited count becomes 1, which would keep the tasks from the CPUs of --exclusive or --cpus-per-gpu.
        CPUS_PER_TASK) ((SLURM_CPUS_PER_TASK > 1)) || [[ $sharing != NO && $per_gpu == N/A ]] ;;
        *) false ;;
        esac || unset "$name"
    done
    export SLURM_NTASKS=$tasks
    ((tasks <= cpus)) || export SLURM_OVERCOMMIT=1
}
forget_other_jobs

not_activated() { die "the environment failed to activate, so the job stops here."; }
trap '((${#BASH_SOURCE[@]} > 1)) || not_activated' ERR # a sourced file may have harmless failures of its own
# ---- Activate your environment here, e.g. `source .venv/bin/activate`, or set PYTHON ----

# shellcheck disable=SC2181 # the trap misses the first command of `a && b`
(($? == 0)) || not_activated
trap - ERR

python=${PYTHON:-python3}
(($#)) || set -- ddp_mnist.py --checkpoint "checkpoint-$SLURM_JOB_ID.pt"
[[ -f $1 || $1 == -m ]] || die "there is no $1 in $PWD. Submit from its folder, or give its full path."
command -v "$python" >/dev/null || die "$python was not found. Set PYTHON to your interpreter."

# Left alone, srun drops the environment after `sbatch --export=NAME=value`, and some versions drop --cpus-per-task.
srun=(srun --export=ALL --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"})

# Rank 0 need not run on the first node, so ask the task itself for its node's names and a free port.
ask='import os, socket
if os.environ["SLURM_PROCID"] == "0":
    print(os.environ["SLURMD_NODENAME"], socket.gethostname(), socket.create_server(("", 0)).getsockname()[1])'
read -r node host port <<<"$(SLURM_OVERLAP=1 "${srun[@]}" "$python" -c "$ask")"
[[ -n $port ]] || die "srun could not start $python: see its error above."
if [[ -n $MASTER_ADDR ]]; then
    say "rank 0 runs on $node, and the others will look for it at your MASTER_ADDR, $MASTER_ADDR."
elif [[ $(scontrol show node "$node" 2>&1) =~ NodeAddr=([^[:space:]]+) ]]; then
    MASTER_ADDR=${BASH_REMATCH[1]} # a node's Slurm name need not resolve
else
    MASTER_ADDR=$host # this site hides its nodes' details
fi
export MASTER_ADDR MASTER_PORT=$port
export PYTHONUNBUFFERED=${PYTHONUNBUFFERED-1} # as torchrun does, or a cancelled job loses what it has printed
export OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-${SLURM_CPUS_PER_GPU:-1}}}

# shellcheck disable=SC2317 # srun runs this in each task, so that every node's GPUs are checked
task() {
    local ranks visible gpus=${SLURM_GPUS_ON_NODE:-0}
    IFS=, read -ra ranks <<<"$SLURM_GTIDS"
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    # With more tasks than GPUs, NCCL fails. With fewer, GPUs stand idle.
    ((gpus == 0 || gpus == ${#ranks[@]})) ||
        die "$SLURMD_NODENAME has ${#ranks[@]} task(s) for $gpus GPU(s). Use --gres=gpu:N with --ntasks-per-node=N." \
            "With a --gpus option, add --gres=none."
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${#ranks[@]}
    export SLURM_NTASKS_PER_NODE=${#ranks[@]} # Lightning insists on it
    ((gpus == 0 || ${#visible[@]} != 1)) || LOCAL_RANK=0 # scripts use it as an index, and a bound task sees one GPU
    exec "$@"
}

# One task of a job array has the array's own id, and that id would reach all of its tasks.
id=$SLURM_JOB_ID
[[ $id != "$SLURM_ARRAY_JOB_ID" ]] || id+=_$SLURM_ARRAY_TASK_ID

# In the background, so that the traps can fire.
"${srun[@]}" bash -c "$(declare -f say die task); task \"\$@\"" task "$python" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    [[ -z $warned ]] || scancel --signal="${STOP_SIGNAL:-TERM}" "$id" # reaches the tasks, and not this shell
    wait "$step"
done
wait "$step"
status=$?

# Exit codes can't tell a stop from a crash, so go by the warning, or by a preemption's grace time, in which
# Slurm would count the exit as a failure. A job that was cancelled or already requeued is no longer RUNNING.
IFS='|' read -r state preempted _ <<<"$(record State PreemptTime)"
if [[ $state == RUNNING && (-n $warned || $preempted == [0-9]*) ]]; then
    if ((status == 0)); then
        say "not requeued: the script was told to stop, but exited 0 as if done. For Lightning, set STOP_SIGNAL=USR1."
    elif ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-10})); then
        scontrol requeue "$id"
    else
        say "not requeued: reached MAX_RESTARTS=${MAX_RESTARTS:-10}."
    fi
fi
exit "$status"
