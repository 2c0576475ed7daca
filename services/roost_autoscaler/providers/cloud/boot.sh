# A machine runs this as root. Before it come the variables of boot_script.py, and three functions
# of the cloud's own: prepare_machine, spot_notice_has_come and before_power_off.

# Not in /tmp, which is swept of old files.
folder=${TMPDIR:-/var/lib}/roost-node
# Compute Engine runs this again after a reboot. The secrets are then kept, as a ticket works once.
[[ $(cat "$folder/redeemed" 2>/dev/null) == "${ticket_environment[*]}" ]] || rm -rf "$folder"
rm -rf "$folder".* "$folder"/{files,pid}

# However this ends, the machine goes off, and so does its bill.
trap 'rm -f "$folder.running"; before_power_off; poweroff || poweroff --force' EXIT

stop() {
    echo "roost stopped: $1"
    exit 1
}

# Runs a command in what is left of the set-up's time. $1 names it, and $2 may be a fix.
step() {
    local left_s=$((setup_timeout_s - SECONDS)) status
    timeout --signal=KILL $((left_s > 0 ? left_s : 1)) "${@:3}" && return
    status=$?
    ((SECONDS < setup_timeout_s)) || stop "$1 ran past provider.launch_timeout_s"
    stop "$1 exited with status $status${2:+. $2}"
}

# Runs the steps from number $1 up to number $2.
run_steps() {
    local index command
    for ((index = $1; index < $2; index++)); do
        command=("${in_node[@]}" "$enter${step_commands[index]}")
        ((step_on_machine[index])) && command=("${as_user[@]}" "cd; ${step_commands[index]}")
        step "${step_names[index]}" "${step_fixes[index]}" "${command[@]}" </dev/null
    done
}

# Copies the file mounts from the archive in folder $1, for owner $2, whose home is $3. The other
# arguments are their targets. It runs as root, on the machine or in the container.
place_files() {
    local unpacked=$1/files owner=$2 home=$3 index=0 target source
    make_folder() {
        [[ -d $1/ ]] || make_folder "${1%/*}" || return
        # A path that ends in a slash or a dot is there once its parent is.
        [[ -d $1/ ]] || { mkdir "$1" && chown "$owner" "$1"; }
    }
    shopt -s dotglob
    mkdir "$unpacked" && tar -xzmpf "$unpacked.tar.gz" -C "$unpacked" || return
    chown -hR "$owner" "$unpacked" || return
    for target in "${@:4}"; do
        source=$unpacked/$((index++))
        case $target in
        "~" | "~/"*) target=$home${target:1} ;;
        [!/]*) target=$home/$target ;;
        esac
        if [[ $target != */ ]]; then
            make_folder "${target%/*}" && cp -a --remove-destination "$source"/* "$target"
        elif make_folder "${target%/*/}" && [[ -d $target ]]; then
            # A folder that is there already, such as /tmp, keeps its owner and mode.
            chown --reference="$target" "$source" && chmod --reference="$target" "$source" &&
                cp -a --remove-destination "$source/." "$target"
        else
            mv -T "$source" "${target%/}"
        fi || return
    done
    rm -rf "$unpacked"
}

# Gives the node's folder and the file mounts to the user who runs the raylet.
hand_over() {
    [[ $("${in_node[@]}" 'echo "<$(id -u):$(id -g) $HOME>"' </dev/null) =~ \<([0-9:]+)\ (.*)\> ]] ||
        stop "cannot run bash as the node's user"
    local owner=${BASH_REMATCH[1]} home=${BASH_REMATCH[2]}
    [[ -z $files_digest ]] || step "copying file_mounts" "" "${as_root[@]}" bash -c \
        "$(declare -f place_files); place_files \"\$@\" && rm \"\$1/files.tar.gz\"" - \
        "$node_folder" "$owner" "$home" "${file_targets[@]}" </dev/null
    "${as_root[@]}" chown -R "$owner" "$node_folder" </dev/null
}

prepare_machine
user=${user:-$(id -un ubuntu 2>/dev/null || id -un)}
id "$user" >/dev/null || stop "the image has no user $user, whom auth.ssh_user names"
# Or logind would empty the raylet's shared memory whenever this user logs out of ssh.
loginctl enable-linger "$user" 2>/dev/null || true
# A login shell that is interactive, as over ssh, since most ~/.bashrc files skip any other.
shell=(bash --login -i -c)
as_user=(runuser -u "$user" -- "${shell[@]}")

mkdir -pm 700 "$folder" && printf %s "$bootstrap" >"$folder/bootstrap" || stop "cannot write $folder"
# `export` is part of the shell, so no command line holds the ticket.
[[ -e $folder/redeemed ]] ||
    (export "${ticket_environment[@]}" && exec sh "$folder/bootstrap" redeem "$folder/home") ||
    stop "it could not get its secrets"
echo "${ticket_environment[*]}" >"$folder/redeemed"
[[ -z $files_digest ]] || step "fetching file_mounts" "" \
    env "${raylet_environment[@]/=FOLDER/=$folder/home}" \
    sh "$folder/bootstrap" fetch "$files_digest" "$folder/files.tar.gz"

# The node is the machine, or else a container on it.
node_folder=$folder in_node=("${as_user[@]}") as_root=() enter='cd; '
if [[ $container ]]; then
    # Ray's initialization_commands find the files here.
    staged=${TMPDIR:-/tmp}/ray_tmp_mount/$cluster_name/
    [[ -z $files_digest ]] || (place_files "$folder" "$user:" / "${file_targets[@]/#/"$staged"}") ||
        stop "cannot copy file_mounts to $staged"
    run_steps 0 "$steps_before_node"
    engine=("${as_user[@]}" 'exec "$@"' - "$container_program" exec -i)
    node_folder=$container_folder enter=
    in_node=("${engine[@]}" "$container" "${shell[@]}") as_root=("${engine[@]}" -u 0 "$container")
    tar -cC "$folder" . | "${as_root[@]}" bash -c 'mkdir -p "$0" && tar -xC "$0"' "$node_folder" ||
        stop "cannot copy into the container, which must keep running and have bash and tar"
fi
hand_over
run_steps "$steps_before_node" "${#step_names[@]}"

(
    until [[ -e $folder.running ]] && spot_notice_has_come &&
        "${as_root[@]}" bash -c "$signal_raylet" "$node_folder" 2>/dev/null; do sleep 2; done
) </dev/null &

: >"$folder.running"
echo "roost is starting the raylet"
# It is signalled by its own pid, as runuser would kill it 2 s after a SIGTERM.
start='ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard; echo $$ >"$0/pid"; exec env "$@"'
"${in_node[@]}" "$enter$start" "$node_folder" "${raylet_environment[@]/=FOLDER/=$node_folder/home}" \
    sh "$node_folder/bootstrap" start "$node_folder" roost_raylet "${raylet_arguments[@]}" </dev/null
stop "the raylet exited with status $?"
