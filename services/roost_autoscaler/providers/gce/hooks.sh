metadata() {
    curl --silent --fail --noproxy '*' --max-time 5 -H 'Metadata-Flavor: Google' "${@:2}" \
        "http://${GCE_METADATA_HOST:-169.254.169.254}/computeMetadata/v1/instance/$1"
}

# Prints the header for the machine's service account. curl reads it from stdin, as it is a secret.
authorization() {
    [[ $(metadata service-accounts/default/token) =~ \"access_token\":\ *\"([^\"]+) ]] &&
        echo "Authorization: Bearer ${BASH_REMATCH[1]}"
}

download_own_script() {
    local get=(curl --silent --fail --location --globoff --max-time 60 --retry 2)
    get+=(--output "$folder.startup" --url "$own_startup_url")
    [[ $own_startup_url == https://storage.googleapis.com/* ]] &&
        authorization | "${get[@]}" -H @- || "${get[@]}"
}

# Runs the script of metadata key $1. As under the guest agent, its failure stops nothing.
run_own_script() {
    chmod 700 "$folder.startup"
    step "metadata's $1" "" bash -c '"$0" || true' "$folder.startup" </dev/null
}

prepare_machine() {
    # A preemption ends the agent that reads this output, and the raylet must outlive that.
    exec > >(tee -p "$folder.log") 2>&1
    if [[ $own_startup_script ]]; then
        printf %s "$own_startup_script" >"$folder.startup" && run_own_script startup-script
    fi
    if [[ $own_startup_url ]]; then
        download_own_script ||
            stop "cannot download metadata's startup-script-url. Let a service account read it"
        run_own_script startup-script-url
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
    { systemctl list-jobs; cat "$folder.shutdown"; } 2>/dev/null | grep -q reboot.target && exit
    # A stopped machine has no console to read, so the reason goes in a guest attribute.
    local started='roost is starting the raylet' header
    for _ in 1 2 3; do grep -qa 'roost stopped: ' "$folder.log" && break || sleep 1; done
    {
        grep -a 'error: the node cannot get Roost' "$folder.log" | tail -n 1
        echo "$started"
        sed -n "/$started/,\$p" "$folder.log" | grep -a 'error: ' | tail -n 1
        grep -a 'roost stopped: ' "$folder.log" | tail -n 1
    } | cut -c -1000 | metadata guest-attributes/roost/stopped -X PUT --data-binary @-
    # Powering off leaves the disks on the bill. Only a service account can delete them from here.
    header=$(authorization) || return
    echo "$header" | curl --silent --max-time 20 -H @- -X DELETE >/dev/null \
        "$compute_endpoint/compute/v1/$(metadata zone)/instances/$(metadata name)"
}
