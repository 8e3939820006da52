//! What each message says, in plain words.

/// The meaning of a message of the algorithm `topic`, going by the first word of its `text`.
pub(crate) fn meaning(topic: &str, text: &str) -> Option<&'static str> {
    Some(match (topic, text.split('(').next()?) {
        ("lamport", "Request") => "Put me in your copy of the queue.",
        ("lamport", "Ack") => "I have. Whatever I ask from now on comes after you.",
        ("lamport", "Release") => "I have left: take me out of the queue.",
        ("centralized" | "ricart-agrawala", "Request") => "May I enter?",
        ("centralized", "Grant") => "You may: it is your turn.",
        ("centralized", "Release") => "I have left.",
        ("ricart-agrawala", "Reply") => "As far as I am concerned, you may.",
        ("token-ring", "Wake") => "Pass it on: this node needs the token.",
        ("token-ring", "Token") => "Here is the token. It rests after this many more hops.",
        ("suzuki-kasami", "Request") => "Whoever has the token: I want it.",
        ("naimi-trehel", "Request") => "This node wants the token. Point to it from now on.",
        ("suzuki-kasami" | "naimi-trehel", "Token") => "Here is the token.",
        ("maekawa", "Request") => "You are in my row or my column: give me your vote.",
        ("maekawa", "Locked") => "You have my vote.",
        ("maekawa", "Failed") => "An earlier request is ahead of yours.",
        ("maekawa", "Inquire") => "An earlier request has come. Can I have my vote back?",
        ("maekawa", "Relinquish") => "You can, since I have to wait anyway.",
        ("maekawa", "Release") => "I have left: your vote is free.",
        ("bully", "Election") => "You outrank me. Are you alive?",
        ("bully", "Ok") => "I am. Stand down.",
        ("bully", "Coordinator") => "I have won.",
        ("ring", "Election") => "These nodes are alive. Add yourself and pass it on.",
        ("ring", "Coordinator") => "This node was the highest. Pass it on.",
        ("race", "Ask") => "Will you support me in this round?",
        ("race", "Support") => "I will, and nobody else.",
        ("race", "Won") => "I have a majority.",
        ("views", "Trial") => "Would you accept a view of these nodes, led by me?",
        ("views", "Willing") => "I would.",
        ("views", "Propose") => "Then accept it.",
        ("views", "Accepted") => "It is on my disk, and the lease that I gave the others is over.",
        ("views", "Install") => "All have accepted: begin.",
        _ => return None,
    })
}
