# Middleware: once the user declines a command, the agent can only read until their next message.
# A model could otherwise ask again in other words, or put the command in a test and run that.

REASON='the user declined a command, so change and run nothing more; tell them what is left'

# Succeeds if the value of the request's first key $1 starts with $2. heddle writes compact JSON,
# with its own keys before any that the model wrote.
has_field() {
    case ${request#*\""$1"\":} in "$2"*) return 0 ;; esac
    return 1
}

is_read_only_call() { has_field toolName '"list_files"' || has_field toolName '"search"' || has_field toolName '"read_file"'; }

is_declined=false
while read -r request; do
    result='{"action":"proceed"}'
    if has_field method '"after"'; then
        result='{"action":"pass"}'
        if has_field toolName '"run_command"' && has_field ok false; then
            case $request in *'was declined'*) is_declined=true ;; esac
        fi
    elif ! has_field method '"before"'; then
        result='{}'
    elif has_field seam '"node"'; then
        # Each message begins at the start node.
        if has_field nodeType '"StartNode"'; then is_declined=false; fi
    elif $is_declined && ! is_read_only_call; then
        result='{"action":"reject","reason":"'$REASON'"}'
    fi
    id=${request%%,*}
    printf '{"id":%s,"result":%s}\n' "${id#*:}" "$result"
done
