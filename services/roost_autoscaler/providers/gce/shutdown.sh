# The guest agent runs this when the machine is preempted, stopped or deleted, and the system stays
# up until it ends. It tells the boot script, and waits for the raylet to leave.
folder=${TMPDIR:-/var/lib}/roost-node
# The jobs show if this is a reboot. The boot script may be stopped only once systemd has gone.
systemctl list-jobs >"$folder.shutdown" 2>/dev/null
if [[ $own_shutdown_script ]]; then
    printf %s "$own_shutdown_script" >"$folder.own" && chmod 700 "$folder.own"
    "$folder.own" &
fi
while [[ -e $folder.running ]] && ((SECONDS < 120)); do sleep 1; done
wait
