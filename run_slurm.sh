#!/bin/bash
# Runs a script with one task per GPU and torchrun's variables, and requeues it shortly before the time limit.
#
#   sbatch run_slurm.sh                        # trains ddp_mnist.py, with a checkpoint of this job's own
#   sbatch --nodes=2 --gres=gpu:4 --ntasks-per-node=4 run_slurm.sh SCRIPT [ARGS...]
#   sbatch --gres=none --ntasks=4 run_slurm.sh SCRIPT [ARGS...]      # a CPU cluster
#
# To outlive the limit, SCRIPT must save and exit non-zero on SIGTERM, and resume when it is run again.
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=2
#SBATCH --mem-per-cpu=2G
#SBATCH --time=1:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --output=slurm-%j.out
#SBATCH --open-mode=append

die() { echo "run_slurm.sh: $*" >&2; exit 1; }
[[ -n $SLURM_JOB_ID ]] || die "submit this with 'sbatch run_slurm.sh'. Without Slurm, use 'python SCRIPT' or torchrun."
warned=
trap 'warned=1' USR1
trap : TERM # on scancel and preemption, stay until the ranks have saved

# ---- Activate your environment here, e.g. `source .venv/bin/activate`, or set PYTHON ----

python=${PYTHON:-python3}
(($#)) || set -- ddp_mnist.py --checkpoint "checkpoint-$SLURM_JOB_ID.pt"
[[ -f $1 || $1 == -m ]] || die "there is no $1 in $PWD. Submit from its folder, or give its full path."
command -v "$python" >/dev/null || die "$python was not found. Set PYTHON to your interpreter."
[[ -z $SLURM_GPUS_PER_NODE || ${SLURM_GPUS_PER_NODE##*:} == "$SLURM_GPUS_ON_NODE" ]] ||
    die "--gpus-per-node conflicts with this file's --gres. Use --gres=gpu:N instead, or add --gres=none."

# A node's Slurm name need not resolve. Its NodeAddr does.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
[[ -n $first && $(scontrol show node "$first") =~ NodeAddr=([^[:space:]]+) ]] ||
    die "cannot determine the address of the first node of $SLURM_JOB_NODELIST."
export MASTER_ADDR=${BASH_REMATCH[1]}
MASTER_PORT=$("$python" -c 'import socket; s = socket.socket(); s.bind(("", 0)); print(s.getsockname()[1])') || exit
export MASTER_PORT OMP_NUM_THREADS=${OMP_NUM_THREADS:-${SLURM_CPUS_PER_TASK:-1}}

# shellcheck disable=SC2317 # srun runs this in each task, so that every node's GPUs are checked
task() {
    local ranks visible gpus=${SLURM_GPUS_ON_NODE:-0}
    IFS=, read -ra ranks <<<"$SLURM_GTIDS"
    IFS=, read -ra visible <<<"$CUDA_VISIBLE_DEVICES"
    ((gpus == 0 || gpus == ${#ranks[@]})) || [[ $SLURM_GPUS_PER_TASK == 1 ]] ||
        die "$SLURMD_NODENAME has ${#ranks[@]} task(s) for $gpus GPU(s). Use --gres=gpu:N with --ntasks-per-node=N."
    export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=${#ranks[@]}
    export SLURM_NTASKS_PER_NODE=${#ranks[@]} # Lightning insists on it
    ((gpus == 0 || ${#visible[@]} != 1)) || LOCAL_RANK=0 # scripts use it as an index, and a bound task sees one GPU
    exec "$@"
}

unset TORCHELASTIC_RUN_ID TORCHELASTIC_USE_AGENT_STORE # stale, if this job was submitted from inside another
# Some versions of srun don't inherit --cpus-per-task. It runs in the background so that the traps can fire.
srun --kill-on-bad-exit=1 ${SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"} \
    bash -c "$(declare -f die task); task \"\$@\"" task "$python" "$@" &
step=$!
while kill -0 "$step" 2>/dev/null; do
    [[ -z $warned ]] || scancel --signal=TERM "$SLURM_JOB_ID" # reaches the tasks, and not this shell
    wait "$step"
done
wait "$step"
status=$?

# Exit codes can't tell a stop from a crash, so go by the warning, or by a preemption's grace time, in which
# Slurm would count the exit as a failure. A job that was cancelled or already requeued is no longer RUNNING.
job=$(scontrol show job "$SLURM_JOB_ID")
if ((status != 0)) && [[ $job == *JobState=RUNNING* && (-n $warned || $job == *PreemptTime=[0-9]*) ]]; then
    ((${SLURM_RESTART_COUNT:-0} < ${MAX_RESTARTS:-10})) || die "not requeued: reached MAX_RESTARTS=${MAX_RESTARTS:-10}."
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
