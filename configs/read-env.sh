# For bash to source. `read_env FILE` exports the variables in FILE.
#
# It reads NAME=value lines as `kubectl create secret --from-env-file` does: the value is the rest of
# the line, with its spaces, `#` and `$`. A file that has a quoted value or an `export` can only be
# meant for a shell, since kubectl keeps the first and refuses the second, so it is run as shell.
read_env() {
    local _text _line _number=0 _name='[A-Za-z_][A-Za-z0-9_]*'
    if [ ! -r "$1" ]; then
        echo "Cannot read $1. docs/deployment.md says how to write it." >&2
        return 1
    fi
    if ! tr -d '\0' <"$1" | cmp -s - "$1"; then
        echo "$1 is not UTF-8 text." >&2
        return 1
    fi
    _text=$(LC_ALL=C sed '1s/^\xEF\xBB\xBF//; s/\r$//' "$1")
    if grep -qE "^\s*((export|source|\.)\s|$_name=[\"'])" <<<"$_text"; then
        set -a
        source <(printf '%s\n' "$_text")
        set +a
        return
    fi
    # Messages give a line's number and never its text, which may be a secret.
    while IFS= read -r _line; do
        _number=$((_number + 1))
        _line=${_line#"${_line%%[![:space:]]*}"}
        if [[ $_line =~ ^$_name= ]]; then
            export "${_line?}"
            if [[ $_line =~ [[:space:]]#|\$(\{|\(|HOME|PATH) ]]; then
                echo "$1, line $_number: the value is the whole rest of the line, unexpanded." >&2
            fi
        elif [[ $_line && $_line != '#'* ]]; then
            echo "$1, line $_number: it should be NAME=value, with no space around the =." >&2
            return 1
        fi
    done <<<"$_text"
}
