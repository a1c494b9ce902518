#!/bin/sh
# Digests the input `text` or, without one, every file under the mount `logs`.

# Treat logs as bytes, so that tr and awk accept any encoding.
export LC_ALL=C

# Tells digest.awk that the file $1 was skipped for the reason $2.
report_skipped() { printf '\n\001\001%s: %s\n' "$2" "$1"; }

# Prints a line with \001 and the name $1, then the output of the filter `$2 $3` on that file.
# A line with \003 follows if the filter fails.
# NUL bytes, from a crash or from UTF-16, would truncate a line in some awks.
print_file() {
    printf '\n\001%s\n' "$1"
    { "$2" ${3:+"$3"} <"$1" 2>/dev/null || printf '\n\003\n'; } | tr -d '\000\001'
}

print_logs() {
    if [ -L "$1" ]; then
        report_skipped "$1" "a symbolic link"
    elif [ -d "$1" ]; then
        for entry in "$1"/*; do print_logs "$entry"; done
    elif [ -f "$1" ]; then
        case $1 in
        *.gz | *.GZ) print_file "$1" gzip -dc ;;
        *.xz) print_file "$1" xz -dc ;;
        *.zst) print_file "$1" zstd -dc ;;
        *.bz2) print_file "$1" bzip2 -dc ;;
        *.zip | *.tgz | *.journal | *.journal~) report_skipped "$1" "not text" ;;
        # A file that is mounted as `logs` has lost its extension.
        logs) if gzip -t <logs 2>/dev/null; then print_file logs gzip -dc; else print_file logs cat; fi ;;
        *) print_file "$1" cat ;;
        esac
    fi
}

{ cat && print_logs logs; } | awk -f "${0%/*}/digest.awk"
