//! docs-qa: ranking, reading and citing.

use super::*;

fn create_documents() -> TestEnvironment {
    let env = TestEnvironment::new();
    let filler = "The office opens early. The office has a kitchen.\n\n".repeat(40);
    env.write_file("docs/a-office.md", format!("{filler}A refund is rare in the office.\n"));
    env.write_file(
        "docs/b/money.md",
        "\u{feff}# Pay\r\nMonthly.\r\n# Refunds\r\nRefunded in a week.\r\n",
    );
    env.write_file("docs/menu.html", "<style>\nrefund {}</style>\n<p>Caf&eacute; hours</p>");
    env.write_file("docs/zh.txt", "退款需要一周。");
    env.write_file("docs/scan.pdf", "%PDF-1.7 refund");
    env.write_file("docs/.env", "refund secret");
    env
}

fn docs_qa_command(env: &TestEnvironment, lines: &[Value]) -> TestCommand {
    scripted_entry_command(env, "docs-qa", lines).args("--mount docs")
}

#[test]
fn passages_are_ranked_and_a_question_is_never_query_syntax() {
    let env = create_documents();
    let search_sources = |question: &str| -> Vec<Value> {
        let command = docs_qa_command(&env, &[build_text_reply("answer", "Done.")])
            .input(json!({"question": question}));
        let state = command.run().parse_final_state();
        state["passages"]
            .as_array()
            .unwrap()
            .iter()
            .map(|passage| passage["source"].clone())
            .collect()
    };
    // A rare word outranks a frequent one, in any inflection.
    assert_eq!(search_sources("How is the office refunding?")[0], "b/money.md:3-4");
    assert_eq!(search_sources("refund").len(), 2);
    assert_eq!(search_sources("\"CAFE\" AND (NEAR* -x:"), ["menu.html:3-3"]);
    assert_eq!(search_sources("退款"), ["zh.txt:1-1"]);
    assert!(search_sources("What is a zebra?").is_empty() && search_sources("?").is_empty());
}

#[test]
fn only_the_documents_can_be_read() {
    let env = create_documents();
    let outside = env.write_file("outside.md", "secret");
    let files = [".env", "../.heddle/bin/read", outside.to_str().unwrap(), "b/money.md:4-9"];
    let reads = files.map(|file| ("read", json!({"file": file, "line": 1})));
    let results = collect_tool_results(docs_qa_command(
        &env,
        &[build_tool_call_reply("answer", &reads), build_text_reply("answer", "Done.")],
    ));
    assert_each_contains(
        &results,
        &["no document", "no document", "no document", r#""4: Refunded in"#],
    );
}

#[test]
fn a_document_that_is_not_utf8_is_skipped_by_name() {
    let env = create_documents();
    env.write_file("docs/fees.txt", b"The refund fee is \xa350.\n");
    std::os::unix::fs::symlink(env.write_file("outside", "refund secret"), env.path("docs/link"))
        .unwrap();
    let replies = [
        build_tool_call_reply("answer", &[("read", json!({"file": "fees.txt"}))]),
        build_text_reply("answer", "No."),
    ];
    let output = docs_qa_command(&env, &replies).args("--set question=refund").run();
    assert_eq!(output.parse_stdout()["skipped"], json!(["fees.txt", "link", "scan.pdf"]));
    output.assert_stderr_contains(&["not UTF-8"]).assert_output_excludes(&["\u{fffd}", "secret"]);
}

#[test]
fn citations_are_quoted_from_the_files_and_invented_ones_are_marked() {
    let env = create_documents();
    let run_with_answer = |text| docs_qa_command(&env, &[build_text_reply("answer", text)]).run();
    let cited = run_with_answer("A week [b/money.md:4, b/money.md:90-91] [.env:1].");
    assert_eq!(cited.parse_final_state()["sources"], json!(["b/money.md:4-4"]));
    cited
        .assert_stdout_contains(&["> Refunded in a week.", "90-91] is not in", "text: scan.pdf"])
        .assert_output_excludes(&["secret"]);
    run_with_answer("A week.").assert_success().assert_stdout_contains(&["cites no passage"]);
}
