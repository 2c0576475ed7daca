# cloud-init runs this as root, after the variables that user_data.py puts before it.

# However this ends, the machine goes off, which terminates the instance and its bill.
trap 'poweroff || poweroff --force' EXIT

stop() {
    echo "roost stopped: $1"
    exit 1
}

spot_notice_has_come() {
    local service=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254} session
    local ask=(curl --silent --fail --noproxy '*' --max-time 2)
    session=$("${ask[@]}" -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' \
        "$service/latest/api/token") &&
        "${ask[@]}" -H "X-aws-ec2-metadata-token: $session" \
            "$service/latest/meta-data/spot/instance-action" >/dev/null
}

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

# Not in /tmp, which is swept of old files.
folder=$(mktemp -d "${TMPDIR:-/var/lib}/roost.XXXXXX") || stop "cannot make a folder for the secrets"
for index in "${!secret_names[@]}"; do
    # printf is part of the shell, so no command line holds the secret.
    (umask 077 && printf %s "${secrets[index]}" | base64 -d >"$folder/${secret_names[index]}") ||
        stop "cannot write the secrets"
done
chown -R "$user" "$folder"

(
    until [[ -s $folder/pid ]] && spot_notice_has_come; do sleep 5; done
    kill -TERM "$(<"$folder/pid")"
) &

echo "roost is starting the raylet"
# It is signalled by its own pid, as runuser would kill it 2 s after a SIGTERM.
start='cd; ulimit -Sn 65536 2>/dev/null || ulimit -Sn hard; echo $$ >"$0"; exec env "$@"'
"${as_user[@]}" "$start" "$folder/pid" \
    "${raylet_environment[@]/=FOLDER/=$folder}" \
    python3 -P -m roost_raylet "${raylet_arguments[@]}" </dev/null
stop "the raylet exited with status $?"
