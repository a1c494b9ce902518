//! Reads agents and teams.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::class::{ComponentClass, ExpectedClass};
use super::diagnostics::quote_names;
use super::field::Field;
use super::flow::ComponentIndex;
use super::property::deduplicate_by_title;
use super::reader::{RawComponent, Reader};
use super::{Actor, Agent, Team, TeamMember, Tool};
use crate::base::error::Error;
use crate::format::document::size::{VALUE_BYTES, estimate_object_size};

/// Accumulates a team's members. An invalid member is `None`.
#[derive(Default)]
struct TeamBuilder<'a> {
    members: Vec<(RawComponent<'a>, Option<TeamMember>)>,
    indices: ComponentIndex<'a>,
    names: HashSet<&'a str>,
    relationships: HashSet<(usize, usize)>,
}

impl<'a> Reader<'a> {
    pub fn read_actor(&mut self, component: RawComponent<'a>) -> Option<Actor> {
        match component.class {
            ComponentClass::Flow => self.read_flow(component).map(Actor::Flow),
            ComponentClass::Team => self.read_cached(component, Self::parse_team).map(Actor::Team),
            _ => self.read_agent(component).map(Actor::Agent),
        }
    }

    fn read_agent(&mut self, component: RawComponent<'a>) -> Option<Arc<Agent>> {
        match component.label.type_name {
            "SpecializedAgent" => self.read_cached(component, Self::parse_specialized_agent),
            _ => self.read_cached(component, Self::parse_agent),
        }
    }

    fn parse_agent(&mut self, component: RawComponent<'a>) -> Option<Agent> {
        let prompt = self.require_template_field(component, "system_prompt");
        let signature = self.read_signature(component);
        let model = self
            .require_field(component, "llm_config")
            .and_then(|config| self.read_llm_config(config));
        let toolboxes = self.read_list_field(component, "toolboxes").into_iter();
        let toolboxes = toolboxes.filter_map(|entry| self.read_toolbox(entry)).collect();
        let (mut transforms, mut summarizers) = (Vec::new(), Vec::new());
        for entry in self.read_list_field(component, "transforms") {
            match self.read_component(entry, ExpectedClass::TRANSFORM) {
                Some(transform) if transform.class == ComponentClass::Summarizer => {
                    summarizers.extend(self.read_cached(transform, Self::parse_summarizer));
                }
                Some(transform) => transforms.extend(self.read_plugin_component(transform)),
                None => {}
            }
        }
        let tools = self.read_tool_list(component, "tools");
        Some(Agent {
            name: component.to_name(),
            description: self.read_description(component),
            inputs: signature
                .inputs
                .unwrap_or_else(|| self.derive_placeholder_inputs(component, &[&prompt])),
            outputs: signature.outputs.unwrap_or_default(),
            prompt,
            tools: self.deduplicate_tools(component, tools),
            toolboxes,
            transforms,
            summarizers,
            human_in_the_loop: self
                .read_boolean_field(component, "human_in_the_loop")
                .unwrap_or(true),
            model: model?,
        })
    }

    fn read_tool_list(&mut self, component: RawComponent<'a>, name: &'a str) -> Vec<Arc<Tool>> {
        self.read_list_field(component, name)
            .into_iter()
            .filter_map(|entry| self.read_tool(entry))
            .collect()
    }

    /// Removes repeated entries from `tools`. Reports an error if two distinct tools share a name.
    fn deduplicate_tools(
        &mut self,
        agent: RawComponent<'a>,
        mut tools: Vec<Arc<Tool>>,
    ) -> Vec<Arc<Tool>> {
        let mut seen = HashMap::new();
        tools.retain(|tool| {
            let Some(other) = seen.insert(tool.name.clone(), tool.clone()) else { return true };
            if !Arc::ptr_eq(&other, tool) && !self.is_stopped() {
                let error = format!("has two tools named {}", quote_names([&tool.name]));
                self.report_error(agent.new_error(error).with_hint("rename or remove one"));
            }
            false
        });
        tools
    }

    fn parse_specialized_agent(&mut self, component: RawComponent<'a>) -> Option<Agent> {
        let declared_signature = self.read_signature(component);
        let base = self
            .require_field(component, "agent")
            .and_then(|base| self.read_component(base, ExpectedClass::AGENT));
        let base = base.and_then(|base| self.read_agent(base));
        let parameters = self.require_field(component, "agent_specialization_parameters")?;
        let parameters = self.read_component(parameters, ExpectedClass::SPECIALIZATION)?;
        let added_signature = self.read_signature(parameters);
        let instructions =
            self.read_template_field(parameters, "additional_instructions").unwrap_or_default();
        let tools = self.read_tool_list(parameters, "additional_tools");
        let human_in_the_loop = self.read_boolean_field(parameters, "human_in_the_loop");

        let base = base?;
        self.charge_memory(estimate_agent_size(&base), component.node)?;
        let mut agent = Agent { name: component.to_name(), ..Agent::clone(&base) };
        let inputs = added_signature
            .inputs
            .unwrap_or_else(|| self.derive_placeholder_inputs(parameters, &[&instructions]));
        agent.inputs = deduplicate_by_title([
            declared_signature.inputs.unwrap_or_default(),
            agent.inputs,
            inputs,
        ]);
        let outputs = [declared_signature.outputs, Some(agent.outputs), added_signature.outputs];
        agent.outputs = deduplicate_by_title(outputs.map(Option::unwrap_or_default));
        if !instructions.is_empty() {
            agent.prompt = format!("{}\n\n{instructions}", agent.prompt);
        }
        agent.tools = self.deduplicate_tools(component, [agent.tools, tools].concat());
        agent.human_in_the_loop = human_in_the_loop.unwrap_or(agent.human_in_the_loop);
        let description =
            self.read_string_field(component, "description").filter(|text| !text.is_empty());
        agent.description = description.unwrap_or(agent.description);
        Some(agent)
    }

    fn parse_team(&mut self, component: RawComponent<'a>) -> Option<Team> {
        let mut signature = self.read_signature(component);
        let mut members = TeamBuilder::default();
        let (read, (can_send_messages, can_hand_off)) = match component.label.type_name {
            "Swarm" => {
                (self.read_swarm(component, &mut members), self.read_handoff_mode(component))
            }
            _ => (self.read_manager_workers(component, &mut members), (true, false)),
        };
        read?;
        let members: Vec<_> =
            members.members.into_iter().map(|(_, it)| it).collect::<Option<_>>()?;
        let first = &members.first()?.actor;
        self.inherit_signature(component, &mut signature, [first.inputs(), first.outputs()]);
        let (inputs, outputs) = (signature.inputs?, signature.outputs?);
        let description = self.read_description(component);
        Some(Team {
            name: component.to_name(),
            description,
            inputs,
            outputs,
            members,
            can_send_messages,
            can_hand_off,
        })
    }

    fn read_manager_workers(
        &mut self,
        team: RawComponent<'a>,
        members: &mut TeamBuilder<'a>,
    ) -> Option<()> {
        let manager = self.require_field(team, "group_manager");
        let manager = manager.and_then(|manager| self.add_team_member(team, manager, members));
        for entry in self.require_non_empty_list(team, "workers") {
            let member_count = members.members.len();
            let Some(worker) = self.add_team_member(team, entry, members) else { continue };
            if worker < member_count {
                self.report_error(duplicate_member_error(team, members.members[worker].0, entry));
            } else if let Some(manager) = manager {
                self.add_relationship(team, [manager, worker], members);
            }
        }
        manager.map(drop)
    }

    fn read_swarm(&mut self, team: RawComponent<'a>, members: &mut TeamBuilder<'a>) -> Option<()> {
        let first = self.require_field(team, "first_agent");
        let first = first.and_then(|first| self.add_team_member(team, first, members));
        for pair in self.require_non_empty_list(team, "relationships") {
            self.charge_steps(1, pair.node)?;
            if pair.node.items().len() != 2 {
                self.report_error(
                    pair.node.new_error(format!("{pair} must be a list: [caller, recipient]")),
                );
                continue;
            }
            let endpoints = self.read_entries(pair).into_iter();
            let endpoints: Vec<_> = endpoints
                .filter_map(|endpoint| self.add_team_member(team, endpoint?, members))
                .collect();
            if let [caller, recipient] = endpoints[..] {
                self.add_relationship(team, [caller, recipient], members);
            }
        }
        first.map(drop)
    }

    /// Returns `(can_send_messages, can_hand_off)` for the `handoff` field of `swarm`.
    fn read_handoff_mode(&mut self, swarm: RawComponent<'a>) -> (bool, bool) {
        let Some(field) = self.get_field(swarm, "handoff") else { return (true, true) };
        let mode = field.node.as_bool().map(usize::from);
        match mode.or_else(|| self.read_choice(field, &["never", "optional", "always"])) {
            Some(0) => (true, false),
            Some(2) => (false, true),
            _ => (true, true),
        }
    }

    /// Returns the entries of the list field `name`. Reports an error if it is missing or empty.
    fn require_non_empty_list(&mut self, team: RawComponent<'a>, name: &'a str) -> Vec<Field<'a>> {
        let Some(list) = self.require_field(team, name) else { return Vec::new() };
        let entries = self.read_entries(list);
        if entries.is_empty() {
            self.report_error(
                list.node.new_error(format!("{list} is empty")).with_hint("list at least one"),
            );
        }
        entries.into_iter().flatten().collect()
    }

    /// Returns the index of the member in `field`, adding it to `members` if it is new.
    fn add_team_member(
        &mut self,
        team: RawComponent<'a>,
        field: Field<'a>,
        members: &mut TeamBuilder<'a>,
    ) -> Option<usize> {
        let component = self.read_component(field, ExpectedClass::ACTOR)?;
        if let Some(index) = members.indices.find_index(component) {
            return Some(index);
        }
        if !members.names.insert(component.label.name) {
            self.report_error(duplicate_member_error(team, component, field));
        }
        let member =
            self.read_actor(component).map(|actor| TeamMember { actor, recipients: Vec::new() });
        members.indices.insert(component, members.members.len());
        members.members.push((component, member));
        Some(members.members.len() - 1)
    }

    fn add_relationship(
        &mut self,
        team: RawComponent<'a>,
        [caller, recipient]: [usize; 2],
        members: &mut TeamBuilder<'a>,
    ) {
        let (component, member) = &mut members.members[caller];
        if component.class != ComponentClass::Agent {
            let error = format!("{} cannot call other members of {}", component.label, team.label);
            self.report_error(
                component.unresolved.new_error(error).with_hint("only an agent can be a caller"),
            );
        } else if let Some(member) = member
            && members.relationships.insert((caller, recipient))
        {
            member.recipients.push(recipient);
        }
    }
}

fn duplicate_member_error(
    team: RawComponent<'_>,
    member: RawComponent<'_>,
    location: Field<'_>,
) -> Error {
    let error = format!("{} has a second member with the name of {}", team.label, member.label);
    location
        .unresolved
        .new_error(error)
        .with_hint("members call each other by name, so each needs its own")
}

fn estimate_agent_size(agent: &Agent) -> usize {
    let properties =
        agent.inputs.iter().chain(&agent.outputs).map(|property| property.estimate_size());
    let transforms =
        agent.transforms.iter().map(|transform| estimate_object_size(&transform.serialized));
    let lists = VALUE_BYTES * (agent.tools.len() + agent.toolboxes.len() + agent.summarizers.len());
    let tool_names = agent.tools.iter().map(|tool| tool.name.len());
    agent.prompt.len()
        + agent.description.len()
        + lists
        + properties.chain(transforms).chain(tool_names).sum::<usize>()
}
