//! `/v1/sessions`. Callers can reach only the sessions that a server created.

use serde_json::{Value, json};

use super::http::Exchange;
use super::{ApiError, ApiResult, Server};
use crate::base::error::Error;
use crate::base::json::{Object, take_field};
use crate::base::{text, time};
use crate::service::session::{self, Session, SessionStore, Suspension};

/// The `flow` in the metadata of a session that a server created. The store can also contain the
/// sessions of `heddle run`, whose IDs are easy to guess.
const CREATOR_NAME: &str = "heddle serve";

pub fn create_session(server: &Server<'_>, exchange: Exchange<'_>, _: &str) -> ApiResult<()> {
    if exchange.parse_json_object()?.contains_key("id") {
        return Err(ApiError::bad_request("the server chooses the \"id\" of a session"));
    }
    exchange.response.send_json(201, json!({"id": server.create_session()?}));
    Ok(())
}

pub fn get_session(server: &Server<'_>, exchange: Exchange<'_>, id: &str) -> ApiResult<()> {
    let (session, mut metadata) = server.open_session(id, "")?;
    let (mut turns, mut messages) = (Vec::new(), Vec::new());
    let checkpoint = session.read_turns(|turn| {
        messages.extend(session::get_turn_messages(&turn).into_iter().flatten());
        turns.push(Value::from(turn));
    });
    let checkpoint = checkpoint.flatten().map_err(|error| storage_error(&error))?;
    let mut body = json!({
        "id": id,
        "createdAt": take_field(&mut metadata, "createdAt"),
        "version": turns.len(),
        "unfinished": checkpoint.is_some(),
    });
    (body["turns"], body["messages"]) = (turns.into(), messages.into());
    if let Some(suspension) = checkpoint.and_then(|checkpoint| checkpoint.suspension) {
        body["suspended"] = format_suspension(&suspension);
    }
    exchange.response.send_json(200, body);
    Ok(())
}

pub fn delete_session(server: &Server<'_>, exchange: Exchange<'_>, id: &str) -> ApiResult<()> {
    let result = server.open_session(id, "")?.0.remove(false);
    result.map_err(|error| ApiError::new(409, "SessionError", &error.to_string()))?;
    exchange.response.send_json(200, json!({"id": id, "deleted": true}));
    Ok(())
}

/// Returns what a caller needs in order to answer. `resume` is omitted: it has the agent's prompt.
pub fn format_suspension(Suspension { by, seam, node, ask, .. }: &Suspension) -> Value {
    json!({"by": by, "seam": seam, "node": node, "ask": ask})
}

impl Server<'_> {
    /// Creates an empty session, and returns its ID.
    pub(super) fn create_session(&self) -> ApiResult<String> {
        let id = time::generate_uuid();
        let session = self.get_session_store()?.get_session(&id, CREATOR_NAME);
        session.and_then(|session| session.create()).map_err(|error| storage_error(&error))?;
        Ok(id)
    }

    /// Returns the session `id`, whose new turns record `agent_name`, and its metadata. Fails with
    /// 404 unless a server created it.
    pub(super) fn open_session(&self, id: &str, agent_name: &str) -> ApiResult<(Session, Object)> {
        if let Ok(session) = self.get_session_store()?.get_session(id, agent_name)
            && let Some(metadata) =
                session.read_metadata().map_err(|error| storage_error(&error))?
            && metadata.get("flow").is_some_and(|flow| flow == CREATOR_NAME)
        {
            return Ok((session, metadata));
        }
        let id = text::truncate(id, 128);
        let message = format!("there is no session {id:?}; POST /v1/sessions creates one");
        Err(ApiError::new(404, "NoSuchSession", &message))
    }

    fn get_session_store(&self) -> ApiResult<&SessionStore> {
        self.config.sessions.as_ref().map_err(storage_error)
    }
}

fn storage_error(error: &Error) -> ApiError {
    ApiError::new(500, "SessionError", &error.to_string())
}
