# Runs $program with the first Python that is new enough. Only `start` needs one that Roost runs on.
[ "$1" = start ] && least=11 || least=6
code=NO_PYTHON found="neither python nor python3 runs on the PATH $PATH"
for name in python python3 /usr/libexec/platform-python; do
    python=$(command -v $name) &&
        version=$("$python" -S -c 'import sys; print("%d.%d" % sys.version_info[:2])') || continue
    [ "${version%.*}" -lt 3 ] || [ "${version#*.}" -lt $least ] || exec "$python" -c "$program" "$@"
    code=PYTHON_TOO_OLD found="$python is $version"
done
echo "error: the node cannot get Roost ($code): $found. Use an image with Python 3.11 or later" >&2
exit 1
