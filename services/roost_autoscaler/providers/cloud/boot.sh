# A machine runs this as root. Before it come the variables of boot_script.py, and three functions
# of the cloud's own: prepare_machine, spot_notice_has_come and before_power_off.

# Not in /tmp, which is swept of old files.
folder=${TMPDIR:-/var/lib}/roost-node
rm -rf "$folder" "$folder".*

# However this ends, the machine goes off, and so does its bill.
trap 'rm -f "$folder.running"; before_power_off; poweroff || poweroff --force' EXIT

stop() {
    echo "roost stopped: $1"
    exit 1
}

prepare_machine
user=${user:-$(id -un ubuntu 2>/dev/null || id -un)}
id "$user" >/dev/null || stop "the image has no user $user, whom auth.ssh_user names"
# Or logind would empty the raylet's shared memory whenever this user logs out of ssh.
loginctl enable-linger "$user" 2>/dev/null || true
# A login shell that is interactive, as over ssh, since most ~/.bashrc files skip any other.
as_user=(runuser -u "$user" -- bash --login -i -c)

for index in "${!setup_commands[@]}"; do
    left_s=$((setup_timeout_s - SECONDS))
    timeout --signal=KILL $((left_s > 0 ? left_s : 1)) \
        "${as_user[@]}" "cd; ${setup_commands[index]}" </dev/null && continue
    status=$?
    ((SECONDS < setup_timeout_s)) || stop "${setup_names[index]} ran past provider.launch_timeout_s"
    stop "${setup_names[index]} exited with status $status"
done

"${as_user[@]}" "cd; python3 -P -c 'import roost_raylet'" </dev/null ||
    stop "Roost is not installed for the python3 of $user: install it in the image or setup_commands"

mkdir -m 700 "$folder" || stop "cannot make a folder for the secrets"
for index in "${!secret_names[@]}"; do
    # printf is part of the shell, so no command line holds the secret.
    (umask 077 && printf %s "${secrets[index]}" | base64 -d >"$folder/${secret_names[index]}") ||
        stop "cannot write the secrets"
done
chown -R "$user" "$folder"

(
    until [[ -s $folder/pid ]] && spot_notice_has_come; do sleep 2; done
    kill -TERM "$(<"$folder/pid")"
) &

: >"$folder.running"
echo "roost is starting the raylet"
# It is signalled by its own pid, as runuser would kill it 2 s after a SIGTERM.
start='cd; ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard; echo $$ >"$0"; exec env "$@"'
"${as_user[@]}" "$start" "$folder/pid" \
    "${raylet_environment[@]/=FOLDER/=$folder}" \
    python3 -P -m roost_raylet "${raylet_arguments[@]}" </dev/null
stop "the raylet exited with status $?"
