# Runs a compiler, and fails if ptxas made wgmmas wait for each other. ptxas only says so as `info`, which none of its
# options turns into an error.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
case $output in
  *"instructions are serialized"* | *"warpgroup.wait is injected"*)
    echo "error: ptxas serialised wgmmas, which ARCWELD_STRICT refuses" >&2
    exit 1 ;;
esac
exit $status
