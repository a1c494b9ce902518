//! local-notetaker, with the real ffmpeg and a mock of whisper-cli. `tests/real` uses the real one.

use super::*;

const NAME: &str = "local-notetaker";

/// Returns an environment that meets the requirements, and whose whisper-cli outputs `transcript`.
fn create_environment_with_transcript(transcript: &str) -> TestEnvironment {
    let env = TestEnvironment::new();
    env.write_file(env.home.join(".heddle/models/ggml-base.en.bin"), "");
    let script = format!("#!/bin/sh\nfor last; do :; done\necho '{transcript}' > \"$last.txt\"\n");
    env.write_executable("bin/whisper-cli", script);
    let path = prepend_to_path(&env.path("bin"));
    env.env("PATH", path)
}

#[test]
fn the_preflight_names_all_that_is_missing() {
    let env = TestEnvironment::new();
    let report = env
        .heddle_command("doctor")
        .arg(get_entry_directory(NAME))
        .env("PATH", &env.work_directory)
        .run()
        .assert_exit_code(1);
    report.assert_stdout_contains(&["whisper-cli", "ffmpeg", "ggml-base.en.bin", "OPENAI_API_KEY"]);
}

#[test]
fn the_transcript_is_printed_before_the_model_call() {
    if is_program_missing("ffmpeg") {
        return;
    }
    let env = create_environment_with_transcript(" (door closes)\n We ship on Thursday.");
    let state = scripted_entry_command(&env, NAME, &[build_text_reply("write", "notes")])
        .run()
        .parse_final_state();
    assert_eq!([&state["transcript"], &state["result"]], ["We ship on Thursday.", "notes"]);
    scripted_entry_command(&env, NAME, &[]).run().assert_fails_with(&["We ship on Thursday."]);
}

#[test]
fn silence_and_noise_reach_no_model() {
    if is_program_missing("ffmpeg") {
        return;
    }
    for (sound, transcript) in
        [("anullsrc", "Made-up words."), ("anoisesrc", "[BLANK_AUDIO]"), ("sine", "Thank you.")]
    {
        let env = create_environment_with_transcript(transcript);
        env.program_command("ffmpeg")
            .args(&format!("-f lavfi -i {sound} -t 1 a.wav"))
            .run()
            .assert_success();
        let output = scripted_entry_command(&env, NAME, &[])
            .args("--mount a.wav:recording --print result")
            .run();
        output.assert_success().assert_stdout_contains(&["heard nothing"]);
    }
}

#[test]
fn a_playlist_is_rejected_as_a_recording() {
    if is_program_missing("ffmpeg") {
        return;
    }
    let env = create_environment_with_transcript("Words.");
    env.write_file("list", "ffconcat version 1.0\nfile other.opus\n");
    let other = format!("{}:other.opus", get_entry_directory(NAME).join("sample.opus").display());
    let command = scripted_entry_command(&env, NAME, &[])
        .args("--mount list:recording")
        .flag("--mount", other);
    command.run().assert_fails_with(&["cannot read the mount recording"]);
}
