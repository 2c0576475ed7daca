metadata() {
    curl --silent --fail --noproxy '*' --max-time 5 -H 'Metadata-Flavor: Google' "${@:2}" \
        "http://${GCE_METADATA_HOST:-169.254.169.254}/computeMetadata/v1/instance/$1"
}

prepare_machine() {
    # A preemption ends the agent that reads this output, and the raylet must outlive that.
    exec > >(tee -p "$folder.log") 2>&1
    if [[ $own_startup_script ]]; then
        printf %s "$own_startup_script" >"$folder.startup" && chmod 700 "$folder.startup"
        "$folder.startup" </dev/null
    fi
    # Under Ray, the guest agent makes this user for Ray's ssh key, with the same groups.
    [[ $user ]] || return
    id "$user" &>/dev/null || useradd --create-home --shell /bin/bash "$user"
    for group in adm docker video google-sudoers; do
        usermod --append --groups "$group" "$user" 2>/dev/null
    done
}

spot_notice_has_come() {
    [[ -e $folder.shutdown || $(metadata preempted) == TRUE ]]
}

before_power_off() {
    # Some images reboot once to load their GPU driver, and the set-up then starts again.
    systemctl list-jobs 2>/dev/null | grep -q reboot.target && exit
    # A stopped machine has no console to read, so the reason goes in a guest attribute.
    local started='roost is starting the raylet' token
    for _ in 1 2 3; do grep -qa 'roost stopped: ' "$folder.log" && break || sleep 1; done
    {
        grep -a 'error: the node cannot get Roost' "$folder.log" | tail -n 1
        echo "$started"
        sed -n "/$started/,\$p" "$folder.log" | grep -a 'error: ' | tail -n 1
        grep -a 'roost stopped: ' "$folder.log" | tail -n 1
    } | cut -c -1000 | metadata guest-attributes/roost/stopped -X PUT --data-binary @-
    # Powering off leaves the disks on the bill. Only a service account can delete them from here.
    [[ $(metadata service-accounts/default/token) =~ \"access_token\":\ *\"([^\"]+) ]] || return
    token=${BASH_REMATCH[1]}
    echo "Authorization: Bearer $token" | curl --silent --max-time 20 -H @- -X DELETE >/dev/null \
        "$compute_endpoint/compute/v1/$(metadata zone)/instances/$(metadata name)"
}
