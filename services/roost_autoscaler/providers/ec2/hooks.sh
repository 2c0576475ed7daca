prepare_machine() { :; }

spot_notice_has_come() {
    local service=${AWS_EC2_METADATA_SERVICE_ENDPOINT:-http://169.254.169.254} session
    local ask=(curl --silent --fail --noproxy '*' --max-time 2)
    session=$("${ask[@]}" -X PUT -H 'X-aws-ec2-metadata-token-ttl-seconds: 60' \
        "$service/latest/api/token") &&
        "${ask[@]}" -H "X-aws-ec2-metadata-token: $session" \
            "$service/latest/meta-data/spot/instance-action" >/dev/null
}

# Powering off terminates the instance, and its console outlives it.
before_power_off() { :; }
