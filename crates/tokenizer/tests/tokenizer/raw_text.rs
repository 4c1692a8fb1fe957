use halfbyte_tokenizer::mask_completion;

use crate::fixtures::{BOS_ID, EOS_ID, create_tokenizer};

#[test]
fn bos_and_eos_occur_once() {
    let tokenizer = create_tokenizer("");
    let text_tokens = tokenizer.encode_text("ab", false).unwrap();
    let expected = [BOS_ID, text_tokens[0], text_tokens[1], EOS_ID];
    for text in ["ab", "<s>ab", "ab</s>", "<s>ab</s>"] {
        assert_eq!(tokenizer.encode_document(text).unwrap(), expected, "{text}");
        let sequence = mask_completion(&tokenizer, "", text, &[EOS_ID]).unwrap();
        assert_eq!((sequence.tokens, sequence.targets), (expected.to_vec(), vec![1, 2, 3]), "{text}");
    }
    for prompt in ["a", "<s>a"] {
        assert_eq!(tokenizer.encode_text(prompt, true).unwrap(), expected[..2]);
        let sequence = mask_completion(&tokenizer, prompt, "b", &[EOS_ID]).unwrap();
        assert_eq!((sequence.tokens, sequence.targets), (expected.to_vec(), vec![2, 3]), "{prompt}");
    }
}

#[test]
fn continuation_keeps_its_leading_space_unless_it_starts_a_text() {
    let tokenizer = create_tokenizer("");
    let tokens = tokenizer.encode_text(" b c", false).unwrap();
    for (prompt, expected) in [("a", " b c"), ("a ", " b c"), ("<s>", "b c")] {
        let prompt = tokenizer.encode_text(prompt, true).unwrap();
        assert_eq!(tokenizer.decode_continuation(&prompt, &tokens, true).unwrap(), expected);
        let mut detokenizer = tokenizer.create_detokenizer(&prompt, true);
        assert_eq!(tokens.iter().map(|&token| detokenizer.decode_next(token).unwrap()).collect::<String>(), expected);
    }
    assert_eq!(tokenizer.get_token_bytes(tokens[0]), b" ");
}
