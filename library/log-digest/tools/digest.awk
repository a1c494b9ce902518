# Groups log lines that differ only in numbers, times and ids. Stdin is the tool's JSON input
# on one line, then the files as digest.sh prints them. POSIX awk.

BEGIN {
    MAX_GROUPS = 50000
    MAX_SKIPPED_NAMES = 10
    ERROR = 1; WARNING = 2; OTHER = 3
    split("error warning other", LEVEL_NAMES, " ")
    LEVEL_KEY = "(log[._]?)?(level|lvl|severity)(_?name|_?text)?|@level|@l"
}

NR == 1 { read_input($0); next }
has_text { next }
/^\001\001/ { add_skipped(substr($0, 3)); next }
/^\001/ { file = substr($0, 2); line_number = is_binary = 0; next }
$0 == "\003" && !is_binary {
    add_skipped("damaged or unreadable from line " (line_number + 1) " on: " file)
    next
}

!line_number++ && (file ~ /\.tar\.[a-z0-9]+$/ || /[\002-\007\016-\032\034-\037]/) {
    is_binary = 1
    add_skipped("not text: " file)
}

!is_binary { add_record($0, file, line_number) }

END {
    text_line_count = split(text, TEXT_LINES, /\\n/)
    for (i = 1; i <= text_line_count; i++) add_record(unescape_json(TEXT_LINES[i]), "text", i)
    print_result(top == "" ? 5 : top + 0)
}

# Splits `json` at its unescaped quotes: the even elements of `parts` are the strings, with \001
# for an escaped backslash and \002 for an escaped quote. Returns the number of parts.
function split_json(json, parts) {
    gsub(/\\\\/, "\001", json)
    gsub(/\\"/, "\002", json)
    return split(json, parts, "\"")
}

# Sets `text`, `has_text` and `top` from the tool's input, which is compact JSON.
function read_input(json,    parts, count, i) {
    count = split_json(json, parts)
    for (i = 2; i < count; i += 2) {
        if (parts[i] == "text" && parts[i + 1] == ":") {
            has_text = 1
            text = parts[i + 2]
        }
        if (parts[i] == "top" && parts[i + 1] ~ /^:[0-9]/) top = substr(parts[i + 1], 2)
    }
}

function unescape_json(line) {
    gsub(/\\u001b/, "\033", line)
    gsub(/\\r/, "\r", line)
    gsub(/\\(u....|.)/, " ", line)
    gsub(/\002/, "\"", line)
    return replace_all(line, "\001", "\\")
}

# Replaces literal text. Awks disagree about backslashes in gsub's replacement.
function replace_all(line, old, new,    result, position) {
    while ((position = index(line, old)) > 0) {
        result = result substr(line, 1, position - 1) new
        line = substr(line, position + length(old))
    }
    return result line
}

function add_skipped(description) {
    if (++skipped_count <= MAX_SKIPPED_NAMES) notes = notes "Skipped, as it is " normalize_text(description) "\n"
}

# A carriage return also ends a line. A file with no other line ending arrives as one record.
function add_record(record, file, line_number,    parts, count, i) {
    count = split(record, parts, "\r")
    for (i = 1; i <= count; i++) add_line(parts[i], file, line_number == 1 ? i : line_number)
}

# Returns `line` without colours, control characters, a byte-order mark and repeated whitespace.
function normalize_text(line) {
    gsub(/\033\[[0-9;]*m|^\357\273\277|^\377\376|^\376\377/, "", line)
    gsub(/\302[\200-\240]/, " ", line)
    gsub(/[\001-\040\177][\001-\040\177]+|[\001-\037\177]/, " ", line)
    gsub(/^ | $/, "", line)
    return line
}

function add_line(line, file, line_number,    status, level, pattern_source, key, group) {
    line = normalize_text(line)
    if (line == "") return
    level = get_field_level(line)
    pattern_source = line = substr(line, 1, 2000)
    # In an access log, the status follows the quoted request.
    if (match(line, /HTTP\/[0-9.]+" [0-9][0-9][0-9]/)) {
        status = substr(line, RSTART + RLENGTH - 3, 3)
        pattern_source = substr(line, 1, RSTART)
        if (!level) level = status ~ /^5/ ? ERROR : status ~ /^4/ ? WARNING : OTHER
    }
    if (!level) level = get_keyword_level(line)
    line_count++
    TOTAL[level]++
    key = level status get_pattern(pattern_source)
    if (!(key in GROUP)) {
        if (group_count == MAX_GROUPS) return ungrouped_count++
        group = GROUP[key] = ++group_count
        LEVEL[group] = level
        EXAMPLE[group] = truncate_example(line)
        FIRST[group] = normalize_text(file) ":" line_number
    }
    COUNT[GROUP[key]]++
}

# Returns the level that the level field of a JSON or logfmt `line` gives, or 0 if it has none.
function get_field_level(line,    parts, count, i, depth, min_depth, level, value) {
    line = tolower(line)
    if (line !~ /level|lvl|severity|"@l"|"priority"/) return 0
    count = split_json(line, parts)
    for (i = 1; i <= count; i++) {
        if (i % 2) {
            # Text outside quotes: a logfmt field, or JSON punctuation.
            if (match(" " parts[i], " (" LEVEL_KEY ")=")) {
                value = substr(parts[i], RSTART + RLENGTH - 1)
                return parse_level(value == "" ? parts[i + 1] : value)
            }
            value = parts[i]
            depth += gsub(/[{]/, "", value) - gsub(/[}]/, "", value)
        } else if (depth > 0 && (!level || depth < min_depth) && parts[i + 1] ~ /^ ?:/) {
            value = parts[i + 1] ~ /^ ?: ?$/ ? parts[i + 2] : parts[i + 1]
            sub(/^ ?: ?/, "", value)
            # journalctl writes a syslog severity as "PRIORITY".
            if (parts[i] == "priority" ? line ~ /"__cursor"/ : parts[i] ~ "^(" LEVEL_KEY ")$") {
                level = parse_level(value)
                min_depth = depth
            }
        }
    }
    return level + 0
}

# Returns the level for a field's `value`: a name, a syslog severity (0 to 7), or a number of pino
# and bunyan (10 to 60). Returns 0 for any other value.
function parse_level(value) {
    if (value ~ /^[0-9]/) {
        value += 0
        if (value > 7 && value % 10 || value > 60) return 0
        return value <= 3 || value >= 50 ? ERROR : value == 4 || value >= 40 ? WARNING : OTHER
    }
    if (value ~ /^(err|eror|fatal|ftl|crit|d?panic|alert|emerg|severe)/) return ERROR
    if (value ~ /^(warn|wrn)/) return WARNING
    return value ~ /^(inf|debug|dbug|dbg|trace|notice|verbose|fine|default)/ ? OTHER : 0
}

# Returns the level of the first keyword in `line`, so that "INFO 0 errors" is not an error.
function get_keyword_level(line,    keyword) {
    line = " " tolower(line) " "
    # Field names such as trace_id, and error fields without a value, are not keywords.
    gsub(/trace_|(err|error|exception)("? ?: ?|=)(null|<?nil>?|false|""|0[ ,}])/, " ", line)
    if (!match(line, /[^a-z](trace|debug|info|notice|warn|warning|err|severe|fatal|panic|crit|critical|alert|emerg|failed|failure|traceback)[^a-z]|(error|exception)[^a-z0-9]/)) return OTHER
    keyword = substr(line, RSTART, RLENGTH)
    return keyword ~ /warn/ ? WARNING : keyword ~ /trace[^a-z]|debug|info|notice/ ? OTHER : ERROR
}

# Returns `line` with # for each word that contains a digit, and for the names in dates.
function get_pattern(line) {
    gsub(/[0-9A-Za-z_.:+-]*[0-9][0-9A-Za-z_.:+-]*/, "#", line)
    gsub(/((Mon|Tue|Wed|Thu|Fri|Sat|Sun),? )?(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[ \/]#/, "#", line)
    gsub(/#[#, \/]*/, "#", line)
    return substr(line, 1, 300)
}

function truncate_example(line) {
    if (length(line) <= 200) return line
    line = substr(line, 1, 200)
    sub(/[\300-\377][\200-\277]*$/, "", line)
    return line "..."
}

function quote_json(value) {
    value = replace_all(replace_all(value, "\\", "\\\\"), "\"", "\\\"")
    return "\"" replace_all(value, "\n", "\\n") "\""
}

# Returns the next group to print: by level, then by count, then by first occurrence.
function take_next_group(    group, best) {
    for (group = 1; group <= group_count; group++) {
        if (group in PRINTED) continue
        if (!best || LEVEL[group] < LEVEL[best]) best = group
        if (LEVEL[group] == LEVEL[best] && COUNT[group] > COUNT[best]) best = group
    }
    PRINTED[best] = 1
    return best
}

function print_result(top,    report, printed_count, group, level) {
    printf "{\"counts\":{\"lines\":%d,\"errors\":%d,\"warnings\":%d,\"distinct\":%d},\"messages\":[",
        line_count, TOTAL[ERROR], TOTAL[WARNING], group_count
    report = sprintf("Lines: %d. Errors: %d. Warnings: %d. Distinct messages: %d.\n",
        line_count, TOTAL[ERROR], TOTAL[WARNING], group_count)
    for (printed_count = 0; printed_count < top && printed_count < group_count; printed_count++) {
        group = take_next_group()
        level = LEVEL_NAMES[LEVEL[group]]
        printf "%s{\"level\":\"%s\",\"count\":%d,\"first\":%s,\"example\":%s}",
            printed_count ? "," : "", level, COUNT[group], quote_json(FIRST[group]), quote_json(EXAMPLE[group])
        report = report sprintf("\n%6d x %s, first at %s\n         %s\n",
            COUNT[group], level, FIRST[group], EXAMPLE[group])
    }
    if (skipped_count > MAX_SKIPPED_NAMES) notes = notes "Other skipped files: " (skipped_count - MAX_SKIPPED_NAMES) "\n"
    if (ungrouped_count) notes = notes "Lines counted but not grouped, past the limit on groups: " ungrouped_count "\n"
    print "],\"report\":" quote_json(report (notes == "" ? "" : "\n" notes)) "}"
}
