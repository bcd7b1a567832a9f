# Serves a model on two machines of your own, each with 8 GPUs.
#
#   ray up deploy/ray-up.yaml                             # installs hocket, starts Ray, then starts the server
#   ray exec deploy/ray-up.yaml 'tail -f ~/hocket.log'    # says "serving gRPC" once the model is loaded
#   ray exec deploy/ray-up.yaml 'cat ~/hocket-api-key'    # the key that clients must give
#   ray down deploy/ray-up.yaml
#
# Replace the values marked PLACEHOLDER. Both machines need rsync, a C compiler and the same python3, 3.11 or later,
# with venv, and for InfiniBand or RoCE libibverbs. Keep them on a private network: NCCL never asks who is calling.
cluster_name: hocket

provider:
  type: local
  head_ip: 192.0.2.1 # PLACEHOLDER, here and in the commands below
  worker_ips: [192.0.2.2] # PLACEHOLDER

auth:
  ssh_user: USER # PLACEHOLDER
  ssh_private_key: ~/.ssh/KEY # PLACEHOLDER. Ray copies it to the head, which logs in to the worker.

auth_mode: token # Ray makes one and copies it to both machines.

file_mounts:
  ~/hocket-source: /path/to/hocket # PLACEHOLDER: your checkout
rsync_exclude: [.git]
rsync_filter: [.gitignore]

# Each command gets a new shell, and `ray down` must find ray too, so the settings go through ~/.bashrc.
# By default Ray lowers its workers' priority, and can take their mapped weights for a leak.
setup_commands:
  - python3 -m venv ~/hocket-env
  - ~/hocket-env/bin/pip install ~/hocket-source 'ray[default]==2.61.0'
  - echo 'export PATH=~/hocket-env/bin:$PATH RAY_worker_niceness=0 RAY_memory_monitor_refresh_ms=0' > ~/hocket-env/rc
  # Triton's cache goes on each machine's own disk, since a home may be shared. `install` fails if it is another user's.
  - install -d -m 700 /var/tmp/hocket-triton-$UID
  - echo 'export TRITON_CACHE_DIR=/var/tmp/hocket-triton-$UID' >> ~/hocket-env/rc
  - grep -q hocket-env/rc ~/.bashrc || echo '. ~/hocket-env/rc' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Only the first autoscaler enters the head in the local provider's list of machines.
  - >-
    ulimit -n 65536; ulimit -l hard; export RAY_enable_autoscaler_v2=0;
    ray start --head --node-ip-address=192.0.2.1 --port=6379 --num-gpus=8 --disable-usage-stats
    --include-dashboard=false --autoscaling-config=~/ray_bootstrap_config.yaml
  - test -s ~/hocket-api-key || (umask 077; od -An -v -N32 -tx1 /dev/urandom | tr -d ' \n' > ~/hocket-api-key)
  # The head now installs the worker, which takes longer than hocket waits for missing GPUs.
  - RAY_enable_autoscaler_v2=0 timeout 1800 bash -c 'until ray status | grep -F "/16.0 GPU"; do sleep 10; done'
  - >-
    HOCKET_API_KEY=$(cat ~/hocket-api-key) nohup setsid --fork
    hocket serve Qwen/Qwen3-235B-A22B --tp 8 --pp 2 --ray-address auto --host 192.0.2.1
    < /dev/null > ~/hocket.log 2>&1

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ulimit -l hard; ray start --address=192.0.2.1:6379 --num-gpus=8
