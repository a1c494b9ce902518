//! csv-analyst: spreadsheet formats, totals, units, read-only SQL and verified figures.

use super::*;

const ANSWER: &str = "See the table.";
const CLEAN: &str = "Day,Item,Net\n2025-01-02,Café,1200.50\n2025-01-13,Tea,-30\n";
const SUMMARY: &str = "SELECT count(*), sum(net), min(day), max(day), min(item) FROM data";
const FIGURES: &str = "| 2 | 1170.5 | 2025-01-02 | 2025-01-13 | Café |";

fn csv_analyst_command(
    environment: &TestEnvironment,
    file: impl AsRef<[u8]>,
    queries: &[&str],
    answer: &str,
) -> TestCommand {
    environment.write_file("file.csv", file);
    let queries = queries.iter().map(|sql| build_text_reply("write_sql", json!({"sql": sql})));
    let lines: Vec<_> = queries.chain([build_text_reply("explain", answer)]).collect();
    scripted_entry_command(environment, "csv-analyst", &lines)
        .args("--mount file.csv:data --print result -q")
}

#[test]
fn equivalent_formats_give_the_same_figures() {
    let environment = TestEnvironment::new();
    for file in [
        CLEAN,
        "\u{feff}sep=;\r\nDAY;Item; Net \r\n02.01.2025;Café;1.200,50 €\r\n13.01.25;Tea;-30 €\r\n;;\r\n",
        "Sales,,\n\nDay,Item,Net\n1/2/2025,Café,\"$1,200.50\"\n1/13/2025,Tea,($30)\nTotal,,1170.5\nDraft\n",
        "Day\tItem\tNet\r\t\t(EUR)\r2 Jan 2025\tCafe\u{301}\t1\u{a0}200,5\r13-Jan-25\tTea\t\u{2212}３０\r",
        "Day|Item|Net\n02/01/2025|Café|1200.5\n|Café Total|1200.5\nDay|Item|Net\n13/01/2025|Tea|30-",
    ] {
        let sql =
            if file.contains("EUR") { SUMMARY.replace("net", "net_eur") } else { SUMMARY.into() };
        csv_analyst_command(&environment, file, &[&sql], ANSWER)
            .run()
            .assert_success()
            .assert_stdout_contains(&[FIGURES]);
    }
}

#[test]
fn ambiguous_and_malformed_files_are_refused() {
    let environment = TestEnvironment::new();
    let latin: Vec<u8> = CLEAN.chars().map(|c| c as u8).collect();
    for (file, message, option, row) in [
        (&latin[..], "CSV UTF-8", "encoding=cp1252", "| 2025-01-02 | Café | 1200.5 |"),
        (b"a;b\nx;1.234\n", "line 2: '1.234'", "decimal=,", "| x | 1234 |"),
        (b"a,b\nx,01/02/2025\n", "line 2: '01/02/2025'", "dates=dmy", "| x | 2025-02-01 |"),
    ] {
        let build_command =
            || csv_analyst_command(&environment, file, &["SELECT * FROM data"], ANSWER);
        build_command().run().assert_fails_with(&[message, option]);
        build_command().flag("--set", option).run().assert_success().assert_stdout_contains(&[row]);
    }
    for (file, message) in [
        ("a,b\nx,1,200\ny,2\nz,3\n", "line 2: 3 cells"),
        ("a,b\n\"x,1\ny,2\n", "line 2"),
        ("Tea,4.50\nCake,3.00\n", "column names"),
        ("\n", "empty"),
    ] {
        csv_analyst_command(&environment, file, &[], ANSWER).run().assert_fails_with(&[message]);
    }
}

#[test]
fn codes_stay_text_and_words_are_null() {
    let file =
        "Order,Order,Due date,Price\n007,a,45663,10\n120,A,45663,ask\n121,b,45664,20\n122,b,,n/a";
    let sql = "SELECT min(order_), count(DISTINCT order__2), min(due_date), avg(price) FROM data";
    let output = csv_analyst_command(&TestEnvironment::new(), file, &[sql], ANSWER).run();
    output
        .assert_success()
        .assert_stdout_contains(&["| 007 | 2 | 2025-01-06 | 15 |", "price is NULL for 'ask'"]);
}

#[test]
fn the_sql_can_only_read_the_tables() {
    let environment = TestEnvironment::new();
    let file = environment.path("made.db").display().to_string();
    let (attach, vacuum) = (format!("ATTACH '{file}' AS other"), format!("VACUUM INTO '{file}'"));
    let queries = [&attach, &vacuum, "DELETE FROM data"];
    csv_analyst_command(&environment, CLEAN, &queries, ANSWER)
        .run()
        .assert_fails_with(&["3 attempts", "not authorized"]);
    assert!(!environment.exists("made.db"));
    // Neither a misspelt column, which SQLite would sum to 0, nor a bare guess is a result.
    let queries = ["SELECT sum(\"nett\") FROM data", "SELECT 42", SUMMARY];
    csv_analyst_command(&environment, CLEAN, &queries, ANSWER)
        .run()
        .assert_success()
        .assert_stdout_contains(&[FIGURES]);
}

#[test]
fn a_figure_that_was_not_computed_is_withheld() {
    let environment = TestEnvironment::new();
    let answer =
        |text| csv_analyst_command(&environment, CLEAN, &[SUMMARY], text).run().assert_success();
    answer("It is 1,170.50 in 2025.").assert_stdout_contains(&["1,170.50", FIGURES]);
    answer("It is 1,170.90.")
        .assert_stdout_contains(&["not computed", FIGURES])
        .assert_output_excludes(&["170.9"]);
}

const COUNT_AND_SUM: &str = "SELECT count(*), sum(v) FROM data";

fn run_query(file: &str, sql: &str, arguments: &str) -> CommandOutput {
    let environment = TestEnvironment::new();
    csv_analyst_command(&environment, file, &[sql], ANSWER).args(arguments).run()
}

#[test]
fn totals_are_verified_by_arithmetic() {
    for (file, expected) in [
        ("R,v\nNorth,100\nSouth,200\nTotal revenue,300", "| 2 | 300 |"),
        ("R,v\n東京,100\n大阪,200\n合計,300", "| 2 | 300 |"),
        ("R,v\nVík,123\nHöfn,456\nHella,78\nSamtals,657", "| 3 | 657 |"),
        ("R,v\nAll regions,300\nNorth,100\nSouth,200", "| 2 | 300 |"),
        (
            "R,I,v\nN,a,10\nN,b,20\nN Total,,30\nS,a,5\nS Total,,5\nTotal,,35\n\nSource: x",
            "| 3 | 35 |",
        ),
        ("R,v\nShell,100\nBP,200\nTotal,250", "| 3 | 550 |"),
        ("R,v\na,1\nb,2\nc,3", "| 3 | 6 |"),
        ("Name,City,v\nAnn,Oslo,1\nBob,,\nCy,,5\nDee,,", "| 4 | 6 |"),
    ] {
        run_query(file, COUNT_AND_SUM, "-q").assert_success().assert_stdout_contains(&[expected]);
    }
    let run =
        |arguments| run_query("R,v\nNorth,100\nSouth,200\nWest,300", COUNT_AND_SUM, arguments);
    run("-q").assert_fails_with(&["line 4", "totals=keep"]);
    run("--set totals=keep").assert_stdout_contains(&["| 3 | 600 |"]);
    run("--set totals=drop").assert_stdout_contains(&["| 2 | 300 |"]);
}

#[test]
fn one_unit_is_stripped_and_mixed_units_allow_no_arithmetic() {
    for (file, expected) in [
        ("I,v\na,\"1,200 kg\"\nb,30 kg", "| 2 | 1230 |"),
        ("I;v\na;1.200,50 zł\nb;-30,00 zł", "| 2 | 1170.5 |"),
    ] {
        run_query(file, COUNT_AND_SUM, "-q").assert_success().assert_stdout_contains(&[expected]);
    }
    let mixed = "I,v\na,$5\nb,€30";
    for sql in [
        COUNT_AND_SUM,
        "SELECT sum(x) FROM (SELECT d.v AS x FROM data d)",
        "SELECT i, v FROM data ORDER BY 2",
        "SELECT CAST(substr(v, 2) AS REAL) FROM data",
    ] {
        run_query(mixed, sql, "-q").assert_fails_with(&["mixes units", "line 3: '€30'"]);
    }
    run_query(mixed, "SELECT count(*) FROM data WHERE v LIKE '$%'", "-q")
        .assert_stdout_contains(&["| 1 |"]);
    run_query("I,v\na,10-20\nb,5\nc,6", COUNT_AND_SUM, "-q")
        .assert_fails_with(&["line 2: '10-20'"]);
}

#[test]
fn versions_keep_their_text() {
    let sql = "SELECT count(DISTINCT version), max(version) FROM data";
    run_query("I,Version\na,1.10\nb,1.1\nc,1.9", sql, "-q")
        .assert_stdout_contains(&["| 3 | 1.10 |"]);
    let run = |arguments| run_query("I,v\na,3.10\nb,3.9", COUNT_AND_SUM, arguments);
    run("-q").assert_fails_with(&["version", "decimal=."]);
    run("--set decimal=.").assert_stdout_contains(&["| 2 | 7 |"]);
}

#[test]
fn a_large_file_is_checked_beyond_its_sample() {
    let rows: String = (0..40_000)
        .map(|index| format!("{index},A rather long name {},$1.25\n", index % 7))
        .collect();
    let build_file =
        |middle: &str| format!("Id,Name,v\n{rows}{middle}{rows}Total,,\"$100,000.00\"\n");
    run_query(&build_file(""), COUNT_AND_SUM, "-q")
        .assert_stdout_contains(&["| 80000 | 100000 |", "total: line 80002"]);
    run_query(&build_file("9,\"two\nlines\",$0\n9,x,€0\n"), COUNT_AND_SUM, "-q")
        .assert_fails_with(&["line 40004: '€0'"]);
}

#[test]
fn data_in_an_input_is_refused_rather_than_ignored() {
    run_query(CLEAN, SUMMARY, "--set source=orders.csv").assert_fails_with(&["--mount FILE:data"]);
}
