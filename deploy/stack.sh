#!/bin/sh
# Implements `make up`, `make up-local` and `make down`. Clients discover the running stack through stack.json.
# This is POSIX shell so that a Docker host does not require Python. Only `up-local` uses .venv.
set -eu

repository_root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)
log_tail_line_count=60

exit_with_error() {
  printf 'Error: %s\n' "$*" >&2
  exit 1
}

# Print the line that assigns the top-level key `home` in the TOML file $1, ignoring byte-order marks and CR.
find_home_assignment() (
  export LC_ALL=C
  tr -d '\000\r\376\377' <"$1" | sed -n -e "1s/^$(printf '\357\273\277')//" -e '/^[[:space:]]*\[/q' \
    -e "/^[[:space:]]*[\"']\{0,1\}home[\"']\{0,1\}[[:space:]]*=/p"
)

# Print the absolute path of the `home` setting, by the same rules as markprobe_api.settings.
resolve_home() {
  path=${MARKPROBE_HOME:-}
  base_directory=$PWD
  config_file=${MARKPROBE_CONFIG:-markprobe.toml}
  if [ -z "$path" ] && [ -n "${MARKPROBE_CONFIG:-}" ] && [ ! -r "$config_file" ]; then
    exit_with_error "Cannot read MARKPROBE_CONFIG=$config_file."
  fi
  if [ -z "$path" ] && [ -r "$config_file" ]; then
    assignment=$(find_home_assignment "$config_file")
    path=$(printf '%s\n' "$assignment" | sed -n \
      -e 's/^[^=]*=[[:space:]]*"\([^"\\]*\)"[[:space:]]*\(#.*\)\{0,1\}$/\1/p' \
      -e "s/^[^=]*=[[:space:]]*'\([^']*\)'[[:space:]]*\(#.*\)\{0,1\}\$/\1/p")
    if [ -n "$assignment" ] && [ -z "$path" ]; then
      exit_with_error "home in $config_file must be a one-line string without escapes; or set MARKPROBE_HOME."
    fi
    base_directory=$(CDPATH='' cd -- "$(dirname -- "$config_file")" && pwd)
  fi
  case $path in
    '') get_default_home ;;
    /*) printf '%s\n' "$path" ;;
    \~ | \~/*) printf '%s\n' "$HOME${path#?}" ;;
    \~*) exit_with_error "home must not start with ~USER, got $path; use an absolute path." ;;
    *) printf '%s\n' "$base_directory/$path" ;;
  esac
}

get_default_home() {
  case ${XDG_DATA_HOME:-}:$(uname -s) in
    /*) printf '%s\n' "$XDG_DATA_HOME/markprobe" ;;
    *:Darwin) printf '%s\n' "$HOME/Library/Application Support/markprobe" ;;
    *) printf '%s\n' "$HOME/.local/share/markprobe" ;;
  esac
}

# Export the variable $1 with the port number $2.
export_port() {
  case $2 in
    0* | *[!0-9]* | ??????*) ;;
    *) [ "$2" -le 65535 ] && export "$1=$2" && return ;;
  esac
  exit_with_error "$1 must be an integer in [1, 65535], got $2."
}

export_ports() {
  export_port MARKPROBE_TRITON_PORT "${MARKPROBE_TRITON_PORT:-8001}"
  export_port MARKPROBE_PROBE_PORT "${MARKPROBE_PROBE_PORT:-50051}"
  export_port MARKPROBE_ANALYSIS_PORT "${MARKPROBE_ANALYSIS_PORT:-50052}"
}

should_use_gpu() {
  case ${MARKPROBE_GPU:-} in
    0) return 1 ;;
    1) return 0 ;;
    '') [ "${MARKPROBE_LAB_DEVICE:-}" != cpu ] && nvidia-smi -L >/dev/null 2>&1 ;;
    *) exit_with_error "MARKPROBE_GPU must be 0 or 1, got $MARKPROBE_GPU." ;;
  esac
}

# compose.yaml requires a token for every subcommand, but only `up` uses its value.
token=unused

run_compose() {
  MARKPROBE_TOKEN=$token docker compose --file "$repository_root/deploy/compose.yaml" "$@"
}

run_local_stack() (
  cd "$repository_root"
  exec .venv/bin/python -m deploy.local_stack "$home_directory" "$@"
)

# Print one line per container: service, state and health.
list_containers() {
  run_compose ps --all --format '{{.Service}} {{.State}} {{.Health}}'
}

# Print `compose` or `processes`, according to the state file, or nothing if no stack was started.
get_stack_type() {
  [ ! -f "$state_file" ] || sed -n -e 's/.*"\(compose\)":.*/\1/p' -e 's/.*"\(processes\)":.*/\1/p' "$state_file"
}

is_stack_healthy() {
  [ -f "$stack_file" ] || return 1
  case $(get_stack_type) in
    compose) [ "$(list_containers | grep -c ' running healthy$')" -eq 3 ] ;;
    processes) run_local_stack check-health ;;
    *) return 1 ;;
  esac
}

# The lab model logs its device once per instance. Triton encloses log messages in double quotes.
print_devices() {
  case $(get_stack_type) in
    compose) run_compose logs --no-color triton ;;
    processes) run_local_stack print-triton-log ;;
  esac | sed -n 's/.* loaded on device \([^"]*\).*/The lab model is on \1./p' | sort -u
}

print_failed_container_logs() {
  list_containers | while read -r service state health; do
    case $state:$health in
      exited:* | dead:* | restarting:* | *:unhealthy)
        printf '\nLast log lines of %s:\n' "$service"
        run_compose logs --no-color --tail "$log_tail_line_count" "$service" </dev/null
        ;;
    esac
  done
}

stop_stack() {
  case $(get_stack_type) in
    compose) run_compose down || exit_with_error '"docker compose down" failed; see its output above.' ;;
    processes) run_local_stack stop ;;
  esac
  rm -f "$stack_file" "$state_file"
}

# Exit successfully if a healthy stack is running. Otherwise remove any previous stack's containers, processes and files.
prepare_start() {
  export_ports
  if is_stack_healthy; then
    echo 'The stack is already up; "make down" stops it.'
    print_devices
    exit 0
  fi
  stop_stack
  (umask 077 && mkdir -p "$home_directory/stack")
}

start_containers() {
  if ! docker compose version >/dev/null 2>&1 || ! docker info >/dev/null 2>&1; then
    exit_with_error '"make up" requires a running Docker engine and its Compose plugin; "make up-local" does not.'
  fi
  set --
  if should_use_gpu; then
    set -- --file "$repository_root/deploy/compose.gpu.yaml"
  elif [ "${MARKPROBE_GPU:-}" = 0 ]; then
    # If Docker's default runtime is NVIDIA's, the container can access the GPUs without requesting them.
    export MARKPROBE_LAB_DEVICE="${MARKPROBE_LAB_DEVICE:-cpu}"
  fi
  prepare_start
  token=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
  [ ${#token} -eq 64 ] || exit_with_error 'Cannot generate a token from /dev/urandom.'
  echo '{"compose": true}' >"$state_file"
  # `--wait` polls for exited containers and can miss one that Docker restarts, so restarts are enabled afterwards.
  export MARKPROBE_RESTART_POLICY=no
  if ! run_compose "$@" up --build --detach --wait; then
    print_failed_container_logs >&2
    run_compose stop || true
    [ $# -eq 0 ] || echo 'A GPU was requested, which requires the NVIDIA Container Toolkit. MARKPROBE_GPU=0 uses the CPU.' >&2
    exit_with_error '"docker compose up" failed; see the output above.'
  fi
  # shellcheck disable=SC2046 # One argument per container id.
  docker update --restart unless-stopped $(run_compose ps --quiet) >/dev/null
  (umask 077 && printf '{"probe": "127.0.0.1:%s", "analysis": "127.0.0.1:%s", "token": "%s"}\n' \
    "$MARKPROBE_PROBE_PORT" "$MARKPROBE_ANALYSIS_PORT" "$token" >"$stack_file")
  print_summary
}

start_processes() {
  prepare_start
  printf 'Starting; the first start downloads the model. Logs are in %s.\n' "$home_directory/stack"
  run_local_stack start "$MARKPROBE_TRITON_PORT" "$MARKPROBE_PROBE_PORT" "$MARKPROBE_ANALYSIS_PORT"
  print_summary
}

print_summary() {
  echo 'The stack is up on 127.0.0.1.'
  print_devices
  [ -x "$repository_root/.venv/bin/markprobe" ] ||
    echo 'Install the client with: python3 -m venv .venv && .venv/bin/pip install .'
  echo 'Try: .venv/bin/markprobe audit lab --watermark kgw:gamma=0.25,delta=2'
}

home_directory=$(resolve_home)
stack_file=$home_directory/stack.json
state_file=$home_directory/stack/started.json

case ${1:-} in
  up) start_containers ;;
  up-local) start_processes ;;
  down) stop_stack ;;
  *) exit_with_error "The argument must be up, up-local or down, got '${1:-}'." ;;
esac
